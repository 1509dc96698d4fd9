"""What PyTorch gives for a graph, if that is an answer which a backend can be held to."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch

from opgap.configs.precisions import Precision
from opgap.tasks.compat.pytorch import pytree
from opgap.tasks.graphs.gaps import measure
from opgap.tasks.searches.hunt.domains import is_defined
from opgap.tasks.searches.hunt.graphs import Graph, Values

# Each operator's rounding, generously, as a share of its largest value.
_NOISE = {"float32": 2e-6, "float16": 1e-3, "bfloat16": 6e-3}
_QUANTIZED_NOISE = 4e-3
_DISTURBED_RUNS, _ROOM_DB = 2, 15.0
# In a low precision, rounding alone flips some decisions.
_MOST_FLIPPED = 0.25


@dataclass(frozen=True)
class Answer:
    calls: Sequence[torch.Tensor]
    precision: Precision
    rounding: float
    """Of what its operator reads. A result that cancels or vanishes is no nearer than that."""
    room_db: float = 0.0

    @property
    def limit_db(self) -> float:
        return limit_of(self.precision) + self.room_db

    def is_missed_by(self, actual: Sequence[torch.Tensor]) -> bool:
        for right, given in zip(self.calls, actual, strict=True):
            gap = measure(right, given)
            if right.is_floating_point() and self._is_only_rounded(right, given):
                continue
            if gap.mismatches and not (self.precision.is_full or self.room_db or gap.breakdown):
                if gap.mismatches > max(_MOST_FLIPPED * right.numel(), 1):
                    return True
            elif gap.problem(self.limit_db):
                return True
        return False

    def _is_only_rounded(self, right: torch.Tensor, given: torch.Tensor) -> bool:
        is_alike = torch.is_tensor(given) and right.shape == given.shape
        return is_alike and _largest(right.double() - given.double()) <= self.rounding


def limit_of(precision: Precision) -> float:
    """Below a cell's, where rounding comes close to that."""
    return precision.limit_db if precision.is_full else precision.limit_db / 2


def answers_of(graph: Graph, precision: Precision) -> dict[str, Answer] | None:
    """By output. None if it is outside a domain, or if rounding could change one much."""
    noise = _QUANTIZED_NOISE if precision.is_quantized else _NOISE[precision.dtype]
    disturb = partial(_disturbed, noise, torch.Generator().manual_seed(0))
    try:
        calls, others = graph.run(), [graph.run(disturb) for _ in range(_DISTURBED_RUNS)]
    except (RuntimeError, IndexError, ValueError, AttributeError):
        return None
    if not (
        graph.inputs
        and graph.outputs
        and all(map(_is_tame, (it for own in calls for it in _results(graph, own))))
        and all(is_defined(it, own, own[name]) for own in calls for name, it in graph.steps.items())
    ):
        return None
    pairs = (
        (own[it], other[it])
        for run in others
        for own, other in zip(calls, run, strict=True)
        for it in graph.outputs
    )
    if any(measure(*pair).problem(limit_of(precision) + _ROOM_DB) for pair in pairs):
        return None

    def answer(name: str) -> Answer:
        read = max(_largest(own[it]) for own in calls for it in graph.steps[name].sources)
        # Zeros have no size of their own, and an approximation need not go through them.
        return Answer([it[name] for it in calls], precision, noise * (read or 1.0))

    return {name: answer(name) for name in graph.outputs}


def _results(graph: Graph, values: Values) -> Iterator[torch.Tensor]:
    """Also those that nothing reads: the place of a maximum that is infinite is arbitrary."""
    yield from values.values()
    for step in graph.steps.values():
        if step.pick is not None:
            results = pytree.tree_leaves(step._replace(pick=None).call(values))
            yield from (it for it in results if it is not None and it.numel())


def _largest(tensor: torch.Tensor) -> float:
    return float(tensor.double().abs().max())


def _is_tame(tensor: torch.Tensor) -> bool:
    """Real and finite, also in fp16, and with no integer that could overflow."""
    is_real = bool(tensor.numel()) and not tensor.is_complex()
    return is_real and _largest(tensor) < torch.finfo(torch.float16).max


def _disturbed(noise: float, random: torch.Generator, tensor: torch.Tensor) -> torch.Tensor:
    if not tensor.is_floating_point():
        return tensor
    shaken = torch.rand(tensor.shape, generator=random, dtype=tensor.dtype) * 2 - 1
    return tensor + shaken * noise * tensor.abs().max()
