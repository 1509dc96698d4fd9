"""Loads a model from each form of source."""
