"""Cuts operators out of a model, and writes them as a script."""
