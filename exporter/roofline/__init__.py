"""Ceilings, calibration and the bottleneck verdict."""
