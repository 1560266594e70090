"""The engine that polls, and the long-running service around it."""
