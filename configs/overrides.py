"""Operators that a target lowers differently from the rest."""

from typing import Annotated, Any, NamedTuple

from pydantic import AfterValidator, ValidationInfo, model_validator
from typing_extensions import Self

from opgap.configs.rules import Selection
from opgap.configs.schema import ExistingPath, folder_of, problem

FLOAT = "float"
SMOOTH = "smooth"
HALF = "fp16"
"""Lowers the whole model as the backend's fp16 target does."""
WEIGHTS = "weights"
"""Loads the changes that a cure has made to the model's weights."""
REWRITES = ("identity", "decomposed", "contiguous", "float64")
CALIBRATIONS = ("min_max", "percentile", "least_error")
EVERY_OPERATOR = ("*",)


class Override(Selection):
    use: Annotated[str, AfterValidator(str.lower)]
    file: ExistingPath | None = None
    stored: str | None = None
    """In place of the file, its entry in the store of the run that made it."""

    @model_validator(mode="after")
    def _has_a_file_for_weights(self, info: ValidationInfo) -> Self:
        if (self.use == WEIGHTS) != bool(self.file or (self.stored and not folder_of(info))):
            raise problem(
                f"'{WEIGHTS}' takes the 'file' that 'opgap fix' wrote, and nothing else does."
            )
        return self

    @property
    def file_name(self) -> str:
        """As it lies beside a script or a sweep file."""
        return self.file.name if self.file else f"weights_{str(self.stored)[-8:]}.pt"


class Finer(NamedTuple):
    """A way to quantize some operators more precisely than the rest."""

    options: dict[str, Any]
    """Those of the target whose quantizer does it."""
    phrase: str
    """What it does, with {} for the operators."""


class LayerWay(NamedTuple):
    """It needs no calibration. A linear layer's input gets a scale for each token."""

    op: str
    bits: int
    group: int | None = None
    """How many weights share a scale. None for a whole row."""


LAYER_WAYS = {
    "8da4w_g128": LayerWay("linear", 4, 128),
    "8da4w": LayerWay("linear", 4, 32),
    "8da8w": LayerWay("linear", 8),
    "embedding_int4": LayerWay("embedding", 4, 32),
    "embedding_int8": LayerWay("embedding", 8),
}
