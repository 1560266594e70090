"""Readers of the kernel's conventions that backends share."""
