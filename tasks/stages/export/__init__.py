"""The export stage: loads a model and its samples, and exports it."""
