"""Works out a quantize's shapes once, where every pass and verifier would do it again."""

from typing import Any

from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensorMode

_validate_cache_key = FakeTensorMode._validate_cache_key


def install() -> None:
    FakeTensorMode._validate_cache_key = _allow_quantize_operators  # type: ignore[method-assign, assignment]


def _allow_quantize_operators(mode: FakeTensorMode, func: Any, args: Any, kwargs: Any) -> None:
    """torch caches only ATen's operators, and these are half of a quantized graph."""
    if not (isinstance(func, OpOverload) and func.namespace == "quantized_decomposed"):
        _validate_cache_key(mode, func, args, kwargs)
