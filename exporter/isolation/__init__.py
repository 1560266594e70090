"""Runs a backend in a child process, so that a vendor's library cannot take the exporter down."""
