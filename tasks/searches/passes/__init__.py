"""Finds out whether one of a backend's own passes is at fault."""
