"""Calls that PyTorch answers, though a backend is free to answer otherwise."""

import re

import torch

from opgap.tasks.searches.hunt.graphs import Step, Value, Values

_WRITTEN = {"index_put": "values", "put": "source", "index_copy": "source", "scatter": "src"}
_COUNTING = re.compile(r"pow|bitwise_\w+_shift|__[lr]shift__")
_ROUNDING_DIVISIONS = ("floor_divide", "remainder", "fmod")


def is_defined(step: Step, values: Values, result: torch.Tensor) -> bool:
    if _writes_a_place_twice(step, values):
        return False
    if result.is_floating_point():
        # With a reciprocal, x / x may be just below 1. Noise on x itself would not show that.
        rounds = step.name in _ROUNDING_DIVISIONS or "rounding_mode" in step.arguments
        return not (rounds and len({*step.sources}) < len(step.sources))
    if not _COUNTING.fullmatch(step.name):
        return True
    count = step.arguments["exponent" if step.name == "pow" else "other"]
    return bool((values[count.name].min() if isinstance(count, Value) else count) >= 0)


def _writes_a_place_twice(step: Step, values: Values) -> bool:
    """Which value stays is then open. With each numbered, one of the numbers gets lost."""
    given, written = step.arguments, _WRITTEN.get(step.name, "")
    if not isinstance(given.get(written), Value) or given.get("accumulate") or "reduce" in given:
        return False
    target, source = (values[given[it].name] for it in ("self", written))
    own = {
        "blank": torch.zeros(target.shape),
        "numbers": torch.arange(1.0, source.numel() + 1).view(source.shape),
    }
    numbering = step._replace(
        arguments={**given, "self": Value("blank"), written: Value("numbers")}
    )
    # A scatter reads no more of its source than it has indices.
    count = (values[given["index"].name] if step.name == "scatter" else source).numel()
    return bool(numbering.call({**values, **own}).unique().count_nonzero() < count)
