"""Operators that a target lowers differently from the rest."""

from typing import Annotated

from opgap.configs.rules import Selection
from opgap.configs.schema import one_of

FLOAT = "float"
REWRITES = ("identity", "decomposed", "contiguous", "float64")
FINER = {"dynamic": {"activations": "dynamic"}, "16a8w": {"precision": "16a8w"}}
"""The options of the target whose quantizer each of these stands for."""


class Override(Selection):
    use: Annotated[str, one_of(FLOAT, *FINER, *REWRITES)]
