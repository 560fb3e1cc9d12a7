"""Every flag of the measuring commands, and the config files that hold them."""
