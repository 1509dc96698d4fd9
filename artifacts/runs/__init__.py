"""The runs in a store: their progress, reading them, and pruning them."""
