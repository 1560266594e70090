"""Snapshots in other people's formats."""
