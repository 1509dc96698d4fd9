"""Searches in PyTorch for the way to quantize a model. It runs in a worker."""
