"""Evaluates a program with the errors that fp16 arithmetic would add to some of its nodes."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from opgap.artifacts.tables.placement import Placement
from opgap.tasks.compat.pytorch import TorchDispatchMode
from opgap.tasks.engine.compare.half.sums import LEAST_NORMAL, Sums, flushed, sums_of
from opgap.tasks.graphs.evaluation import Evaluation
from opgap.tasks.graphs.operators import (
    arguments,
    base_name,
    is_batch_norm,
    is_compute,
    is_dequantize,
)
from opgap.tasks.graphs.program import Program
from opgap.tasks.graphs.tags import HANDLE, get_tag

# Of a larger output, only so many sums are made, and the others borrow their errors.
_MOST_SUMS, _EXTREMES, _NEIGHBOURS = 256, 16, 8
_ALIKE = 1.25
_ELEMENTWISE = {getattr(torch.ops.aten, it) for it in ("add", "sub", "mul", "div")}


class Harm(NamedTuple):
    share: float
    """The error's power beside the signal's."""
    node: Node
    terms: int
    """Of its sums. 0 if the harm is that tiny values become zero."""


class _Errors(NamedTuple):
    """Of some sums, in the order of their values."""

    values: torch.Tensor
    shares: torch.Tensor
    """Each one's error, beside its size."""
    sizes: tuple[float, ...]
    terms: int


@dataclass
class HalfArithmetic:
    """It lasts for all of a model's calls, so that those of a like size share their sums."""

    nodes: Collection[Node]
    worst: Harm | None = None
    products: int = 0
    """How many it has seen, which is what an emulator's time goes by."""
    _known: dict[Node, _Errors] = field(default_factory=dict)
    _random: torch.Generator = field(default_factory=lambda: torch.Generator().manual_seed(0))

    def with_sums(self, node: Node, sums: Sums, output: torch.Tensor, gains: Any) -> torch.Tensor:
        flat = output.flatten().float()
        self.products += len(flat) * sums.length
        if len(flat) <= _MOST_SUMS:
            errors, terms = sums.errors(output, torch.arange(len(flat)), gains)
        else:
            known = self._errors_of(node, sums, output, gains)
            terms = known.terms
            apart = torch.randint(-_NEIGHBOURS, _NEIGHBOURS, flat.shape, generator=self._random)
            # From sums of a like value: one that is large stalls, and so is too small.
            ranks = torch.searchsorted(known.values, flat) + apart
            # In proportion, or the error of one outlier would be lent to ordinary values.
            errors = known.shares[ranks.clamp_(0, _MOST_SUMS - 1)] * _size_of(flat, known.sizes)
        return self.noted(node, output, (flat + errors).reshape(output.shape), terms)

    def noted(
        self, node: Node, right: torch.Tensor, wrong: torch.Tensor, terms: int
    ) -> torch.Tensor:
        signal = right.float().nan_to_num(0, 0, 0)
        error = (wrong.float() - signal).where(right.isfinite(), 0.0).norm().nan_to_num(math.inf)
        share = (float(error) / (float(signal.norm()) or math.inf)) ** 2
        if share > (self.worst.share if self.worst else 0):
            self.worst = Harm(share, node, terms)
        return torch.empty_like(right).copy_(wrong)

    def _errors_of(self, node: Node, sums: Sums, output: torch.Tensor, gains: Any) -> _Errors:
        flat = output.flatten().float()
        sizes = (
            sums.length,
            float(flat.abs().nan_to_num(0, 0, 0).mean()),
            float(sums.source.float().abs().mean()),
        )
        known = self._known.get(node)
        pairs = zip(sizes, known.sizes, strict=True) if known else ()
        if known and all(old / _ALIKE <= new <= old * _ALIKE for new, old in pairs):
            return known
        anywhere = torch.randint(len(flat), [_MOST_SUMS - _EXTREMES], generator=self._random)
        places = torch.cat([anywhere, flat.abs().topk(_EXTREMES, sorted=False).indices])
        values, order = flat[places].sort()
        errors, terms = sums.errors(output, places[order], gains)
        self._known[node] = _Errors(values, errors / _size_of(values, sizes), sizes, terms)
        return self._known[node]


class InHalf(Evaluation):
    def __init__(self, arithmetic: HalfArithmetic, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._arithmetic = arithmetic

    def _call(self, node: Node) -> Any:
        arithmetic = self._arithmetic
        if node not in arithmetic.nodes:
            return super()._call(node)
        # With a batch norm folded in, its weights and its values are of another size.
        gains = next(map(self._gains_of, filter(is_batch_norm, node.users)), None)
        with _InHalf(arithmetic, node, gains):
            value = super()._call(node)
        if not isinstance(value, torch.Tensor) or gains is not None:
            return value
        kept = flushed(value)
        return value if torch.equal(kept, value) else arithmetic.noted(node, value, kept, 0)

    def _gains_of(self, norm: Node) -> torch.Tensor:
        given = map_arg(arguments(norm), lambda it: self._program.constants.get(it))
        if given.get("running_var") is None:
            return torch.ones(norm.all_input_nodes[0].meta["val"].shape[1])
        gains: torch.Tensor = (given["running_var"].float() + given["eps"]).rsqrt()
        return gains if given["weight"] is None else gains * given["weight"].float()


def nodes_in_half(program: Program, placements: Mapping[int, Placement]) -> set[Node]:
    """Those that XNNPACK has. It takes attention in float32, and quantized sums in integers."""
    return {
        node
        for node in filter(is_compute, program.calls)
        if _is_half(node) and any(map(_is_half, node.all_input_nodes))
        if placements.get(get_tag(node, HANDLE), Placement()).partition is not None
        if not ("attention" in base_name(node) or any(map(is_dequantize, node.all_input_nodes)))
    }


def harm_text(terms: int) -> str:
    """As it follows an operator's name."""
    if terms:
        return f"is a long sum in fp16, of {terms:,} products"
    return f"has values below {LEAST_NORMAL:.1e}, which fp16 arithmetic makes zero"


def _size_of(values: torch.Tensor, sizes: tuple[float, ...]) -> torch.Tensor:
    """A sum near zero has come through partial sums of the usual size."""
    return values.abs().nan_to_num(0, 0, 0) + (sizes[1] or 1.0)


def _is_half(node: Node) -> bool:
    return getattr(node.meta.get("val"), "dtype", None) == torch.float16


class _InHalf(TorchDispatchMode):
    def __init__(self, arithmetic: HalfArithmetic, node: Node, gains: torch.Tensor | None) -> None:
        super().__init__()
        self._arithmetic, self._node, self._gains = arithmetic, node, gains

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func.overloadpacket in _ELEMENTWISE:
            wrong = func(*map(flushed, args), **(kwargs or {}))
            return self._arithmetic.noted(self._node, result, wrong, 0)
        sums = None if kwargs else sums_of(func, args, result)
        if not (sums and sums.length and result.numel()):
            return result
        return self._arithmetic.with_sums(self._node, sums, result, self._gains)
