"""Measurements beside peers. docs/performance.md gives the method."""
