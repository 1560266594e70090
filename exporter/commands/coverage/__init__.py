"""The `coverage` command."""
