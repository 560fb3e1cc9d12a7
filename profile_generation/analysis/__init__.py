"""Figures and warnings, computed from recordings alone."""
