"""Compares a device's tensors with the float model's."""
