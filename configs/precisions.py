"""What a precision's name stands for."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple


class TokenLimits(NamedTuple):
    min_top1_agreement: float
    max_kl: float


# docs/generation.md has the measurements behind them.
_TOKEN_LIMITS = {"float32": TokenLimits(0.98, 1e-8), "float16": TokenLimits(0.95, 1e-3)}
_COARSE_TOKEN_LIMITS = TokenLimits(0.8, 0.1)


@dataclass(frozen=True)
class Precision:
    name: str
    limit_db: float
    """The least SQNR that passes, unless the sweep sets another."""
    is_quantized: bool = False
    dtype: str = "float32"
    """Of the model's float tensors, as torch spells it."""

    @property
    def is_full(self) -> bool:
        return self.dtype == "float32" and not self.is_quantized

    @property
    def token_limits(self) -> TokenLimits:
        """For a model that generates."""
        fine = None if self.is_quantized else _TOKEN_LIMITS.get(self.dtype)
        return fine or _COARSE_TOKEN_LIMITS


FP32 = Precision("fp32", 60.0)
FP16 = Precision("fp16", 30.0, dtype="float16")
BF16 = Precision("bf16", 20.0, dtype="bfloat16")
INT8 = Precision("int8", 20.0, is_quantized=True)


STANDARD = (FP32, FP16, BF16, INT8)


def precision_of(dtype: str, is_quantized: bool = False) -> Precision:
    return INT8 if is_quantized else next((it for it in STANDARD if it.dtype == dtype), FP32)


def lowest(precisions: Iterable[Precision]) -> Precision:
    return min(precisions, key=lambda precision: (precision.limit_db, not precision.is_quantized))
