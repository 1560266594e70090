"""Devices, readings, allocations, events, snapshots and the metric catalogue."""
