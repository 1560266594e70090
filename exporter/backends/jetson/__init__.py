"""The GPU of an NVIDIA Jetson."""
