"""When sources are read, and what happens when they fail or do not answer."""
