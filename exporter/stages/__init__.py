"""Stages make a new snapshot from one. They may remember earlier snapshots, and do no I/O."""
