"""Helpers that know nothing of accelerators: text, time, errors, logging and protocols."""
