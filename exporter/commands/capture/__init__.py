"""The `capture` command."""
