"""A model's own metrics, over all of its samples."""
