"""AMD GPUs, from sysfs and the render node."""
