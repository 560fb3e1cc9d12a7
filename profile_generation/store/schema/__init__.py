"""The types of run.json. Their field names are public."""
