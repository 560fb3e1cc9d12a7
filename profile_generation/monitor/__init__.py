"""The sampling process: GPU and host readings on the worker's clock."""
