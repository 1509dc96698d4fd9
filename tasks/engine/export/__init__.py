"""Exports a model, and checks the program against eager PyTorch."""
