"""Learns an engine from a saved run, and simulates loads that were never run."""
