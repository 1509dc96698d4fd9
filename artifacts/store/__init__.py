"""The store: each stage's result, named by its content."""
