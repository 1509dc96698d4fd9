"""What can be wrong with a model or its samples."""

from opgap.configs.errors import OpgapError

AT = "At "
"""Starts the note with which an exception names a line of the model's code."""


class ModelError(OpgapError):
    """The model cannot be loaded, or does not run in PyTorch."""


class InputError(OpgapError):
    """The samples cannot be read, or do not fit the model."""
