"""Runs an app's own loop in eager PyTorch, and keeps what it needs to run on a device."""

import textwrap
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch

from opgap.artifacts.formats import FORMAT
from opgap.configs.errors import OpgapError
from opgap.configs.methods import Drive
from opgap.tasks.compat.pytorch import pytree
from opgap.tasks.engine.model.eager import Eager, afresh, named_leaves
from opgap.tasks.engine.model.errors import ModelError
from opgap.tasks.engine.model.signature import Signature, with_dataclasses_registered
from opgap.tasks.graphs.layouts import misplaced
from opgap.tasks.graphs.samples import Call, Sample

MOST_DRIVEN_CALLS = 10_000
_LONGEST_TEXT = 400


@dataclass(frozen=True)
class Result:
    """What a loop returned."""

    text: str
    leaves: list[Any]

    @classmethod
    def of(cls, value: Any) -> "Result":
        text = getattr(value, "text", None)
        text = text if isinstance(text, str) else textwrap.shorten(repr(value), _LONGEST_TEXT)
        leaves = (leaf for _, leaf in named_leaves(getattr(value, "tokens", value)))
        return cls(text, [*map(_comparable, leaves)])


@dataclass
class Drives:
    """As it is stored."""

    frozen: bytes
    """The loops, from before they ran."""
    signatures: dict[str, Signature]
    results: list[Result] = field(default_factory=list)
    returns: dict[str, Any] = field(default_factory=dict)
    """What each method returns, with an empty tensor for each tensor."""
    compared: dict[str, list[int]] = field(default_factory=dict)
    """The leaves of that which the program computes."""
    format: int = FORMAT


def record_drive(
    drive: Drive,
    methods: Eager,
    notes: Drives,
    warnings: list[str],
    keep: Callable[[int, Any], object] | None = None,
) -> Sample:
    """`keep` is shown each call's number and result."""
    calls: list[Call] = []

    def call(name: str, /, *args: Any, **kwargs: Any) -> Any:
        method, where = methods[name], f"Call {len(calls)} of the drive, to {name},"
        if len(calls) >= MOST_DRIVEN_CALLS:
            raise ModelError(f"The drive made {len(calls):,} calls without ending. Shorten it.")
        leaves = method.signature.leaves(args, kwargs, where)
        calls.append(Call(name, method.signature.flatten(leaves, where.rstrip(","))))
        for argument, leaf in zip(method.signature.arguments, leaves, strict=True):
            warnings.extend(misplaced(argument, leaf) if isinstance(leaf, torch.Tensor) else ())
        result = with_dataclasses_registered(method.module(*args, **kwargs))
        notes.returns.setdefault(name, pytree.tree_map_only(torch.Tensor, _empty, result))
        if keep:
            keep(len(calls) - 1, result)
        # A program's outputs are never its own state, which the next call would change.
        return pytree.tree_map_only(torch.Tensor, torch.clone, result)

    with afresh(method.module for method in methods.values()):
        try:
            result = drive({name: partial(call, name) for name in methods})
        except OpgapError:
            raise
        except Exception as error:
            raise ModelError(
                f"The drive fails in plain PyTorch after {len(calls)} call(s), before any export:"
                f" {type(error).__name__}: {error}"
            ) from error
    if not calls:
        raise ModelError(
            f"The drive called no method. It has to use those that it is given, as in"
            f" methods[{next(iter(methods))!r}](x), and not the modules themselves."
        )
    notes.results.append(Result.of(result))
    return calls


def _empty(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(0, dtype=tensor.dtype)


def _comparable(leaf: Any) -> torch.Tensor | int | float | str:
    if isinstance(leaf, np.ndarray | np.generic) and leaf.dtype.kind in "biufc":
        return torch.tensor(leaf)
    if isinstance(leaf, torch.Tensor | int | float | str):
        return leaf
    return repr(
        sorted(map(repr, leaf)) if isinstance(leaf, set) else getattr(leaf, "__dict__", leaf)
    )
