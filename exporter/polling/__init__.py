"""When devices are read, and what happens when they do not answer."""
