"""A simulated node: a changing file tree for the real backends to read."""
