"""What is read that is not a device: schedulers, processes, the kernel's log and work files."""
