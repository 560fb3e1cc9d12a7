"""One module a topic: its CSV columns and its tables."""
