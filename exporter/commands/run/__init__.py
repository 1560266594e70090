"""`run`: `time` for accelerators."""
