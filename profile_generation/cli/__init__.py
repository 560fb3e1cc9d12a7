"""One module a command: flags and a config file become settings."""
