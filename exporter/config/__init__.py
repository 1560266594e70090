"""Settings from flags, variables and the configuration file."""
