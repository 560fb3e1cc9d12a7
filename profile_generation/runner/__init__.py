"""The parent process: sweeps, supervision, capacity search and placement."""
