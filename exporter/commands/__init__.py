"""One file or folder for each command. Each has `add_flags(parser)` and `run(arguments)`."""
