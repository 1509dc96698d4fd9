"""Leads a hunt towards what the backend takes and what is untried, and away from what is known."""

import itertools
import math
import operator
import random
from collections import Counter
from collections.abc import Collection, Iterator

import torch

from opgap.artifacts.hunts.experience import Experience, Outcome
from opgap.tasks.compat.pytorch import OpOverload
from opgap.tasks.devices.host import Runtime
from opgap.tasks.graphs.tensors import dtype_name
from opgap.tasks.searches.hunt.catalog import Catalog, parts_of, plain_name
from opgap.tasks.searches.hunt.graphs import WRITE, Graph, Step, Value, layout_name, parameters_of

# What stays on the CPU is still a neighbour of what does not.
_LEAST_INTEREST, _WITHOUT_KERNEL = 0.02, 0.01
# A backend gives these its own layouts and fusions, and few tensors fit them.
_OF_LAYERS, _FOR_A_LAYER = {"weight", "kernel_size", "output_size"}, 4
_UNSIZED = torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output


class Steering:
    def __init__(self, catalog: Catalog, earlier: Experience, has_delegate: bool) -> None:
        self.new, self._all, self._has_delegate = Experience(), earlier, has_delegate
        parts = {op: parts_of(samples) for op, samples in catalog.items()}
        self._parts = {op: frozenset(map(plain_name, it)) for op, it in parts.items()}
        alike, kernels = (
            Counter(self._parts.values()),
            " ".join(Runtime.get().operator_registry.operator_names),
        )

        def share(names: frozenset[str]) -> float:
            """Most for an operator that is its own kernel."""
            has_kernels = all(f"{it}." in kernels or f"{it}_" in kernels for it in names)
            return (
                (1 if has_kernels else _WITHOUT_KERNEL)
                / max(len(names), 1)
                / math.sqrt(alike[names])
            )

        self._share = {
            op: share(self._parts[op]) for op in catalog if not any(map(_is_unsized, parts[op]))
        }
        self._worth = {op: it * _room_to_vary(op) for op, it in self._share.items()}

    def chooser(self, draw: random.Random) -> Iterator[str]:
        """Operators, by what is known now."""
        ops = [*self._worth]
        # The second gives every kernel of the backend the same chance, as a neighbour needs.
        by_worth = (self._worth[it] * (self._interest(it) + _LEAST_INTEREST) for it in ops)
        by_kernel = (self._share[it] * self._interest(it) ** 3 for it in ops)
        tried = [math.pow(1 + self._all.passed[it] + self._all.failed[it], 0.25) for it in ops]
        each = [
            [*itertools.accumulate(map(operator.truediv, it, tried))]
            for it in (by_worth, by_kernel)
        ]
        while True:
            yield draw.choices(ops, cum_weights=draw.choice(each))[0]

    def _interest(self, op: str) -> float:
        """The chance that the backend takes it."""
        known, parts = self._all, self._parts[op]
        chances = ((known.delegated[it] + 0.3) / (known.placed[it] + 1) for it in parts)
        return min(chances, default=0) if self._has_delegate else 1

    def risk(self, graph: Graph) -> float:
        """That it fails in a way that is known."""
        passed, failed = self._all.passed, self._all.failed
        return max(failed[it] / (failed[it] + passed[it] + 0.5) for it in _traits(graph))

    def novelty(self, graph: Graph) -> float:
        """Near 1 with an operator that has never worked here."""
        return max(1 / (1 + self._all.passed[it.op]) for it in graph.steps.values())

    def note(self, graph: Graph, outcome: Outcome, delegated: Collection[str]) -> None:
        """Of a failure, the graph has only what that needs."""
        learnt, values = Experience(), graph.run()[0]
        (learnt.passed if outcome == "right" else learnt.failed).update(_traits(graph))
        for name, step in graph.steps.items():
            given, is_taken = values[step.sources[0]], name in delegated
            kind = f"{step.name} {dtype_name(given.dtype)} {layout_name(given)}"
            learnt.outcomes.update([f"{kind} {outcome}", *[f"{kind} delegated"] * is_taken])
            if given.dtype == torch.float32 and outcome in ("right", "unsupported"):
                parts = sorted(self._parts.get(step.op, ()), key=self._all.delegated.__getitem__)
                # Of several parts on the CPU, only one need have been refused.
                learnt.placed.update(parts if is_taken else parts[:1])
                learnt.delegated.update(parts if is_taken else ())
        self.new.add(learnt)
        self._all.add(learnt)


def _room_to_vary(op: str) -> float:
    names = [it.name for it in parameters_of(op)]
    is_layer = not _OF_LAYERS.isdisjoint(names) and "loss" not in op
    return math.pow(len(names), 0.7) * (_FOR_A_LAYER if is_layer else 1)


def _is_unsized(part: OpOverload) -> bool:
    """The data decides its result's shape, for which a program cannot plan."""
    return plain_name(part) != "index" and any(it in part.tags for it in _UNSIZED)


def _traits(graph: Graph) -> set[str]:
    """Each could be all that a failure depends on."""
    values, found = graph.run()[0], set[str]()
    whole = [graph.scheme, "dynamic" * graph.is_dynamic]
    for step in graph.steps.values():
        given = [values[it] for it in step.sources]
        rank = f"rank={given[0].dim()}"
        kinds = {dtype_name(it.dtype) for it in given} | {*map(layout_name, given), *whole} - {""}
        before = [graph.steps[it].op for it in step.sources if it in graph.steps]
        roles = "+".join(graph.leaves[it].role for it in step.sources if it in graph.leaves)
        own = [
            roles,
            *kinds,
            rank,
            *before,
            *_arguments(step),
            f"shapes={len({it.shape for it in given})}",
        ]
        found |= {step.op, *kinds, *(f"{step.op} {it}" for it in own)}
        found |= {f"{step.op} {rank} {it}" for it in (*before, *_arguments(step))}
    return found


def _arguments(step: Step) -> Iterator[str]:
    for name, value in step.arguments.items():
        first = min(value, key=str, default=None) if isinstance(value, list) else value
        if isinstance(first, int | float):
            yield f"{name}={first:g}" if first in (0, 1) else f"{name}{'<0' if first < 0 else '>0'}"
        elif step.op != WRITE:
            yield name if isinstance(first, Value) else f"{name}={first}"
