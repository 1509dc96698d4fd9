"""Operators that a target lowers differently from the rest."""

from typing import Annotated, Any, NamedTuple

from pydantic import AfterValidator

from opgap.configs.rules import Selection

FLOAT = "float"
REWRITES = ("identity", "decomposed", "contiguous", "float64")


class Override(Selection):
    use: Annotated[str, AfterValidator(str.lower)]


class Finer(NamedTuple):
    """A way to quantize some operators more precisely than the rest."""

    options: dict[str, Any]
    """Those of the target whose quantizer does it."""
    phrase: str
    """What it does, with {} for the operators."""
