"""NVIDIA GPUs, from NVML."""
