"""The user's model as every stage meets it: its arguments, its state, and its calls in PyTorch."""
