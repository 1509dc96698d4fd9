"""Generates small models, and reduces those that a backend gets wrong to their causes."""
