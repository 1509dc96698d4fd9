"""Loads a model from its source, and reads its samples from users' files."""
