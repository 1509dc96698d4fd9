"""Reads a model's inputs from users' files."""
