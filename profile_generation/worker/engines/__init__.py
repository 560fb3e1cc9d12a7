"""The only code that touches an engine's API."""
