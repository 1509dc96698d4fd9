"""Builds the shipped program and the tapped ones."""
