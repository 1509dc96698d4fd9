"""Compares a device's outputs and tensors with the float model's, and gives the verdict."""
