"""Devices, readings, snapshots and the metric catalogue."""
