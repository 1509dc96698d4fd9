"""Tries ways of quantizing a model in PyTorch, without lowering it."""
