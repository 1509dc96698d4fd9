"""Runs the float model with chosen groups' errors put into it."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import torch
from torch.fx import Node

from opgap.tasks.engine.compare.evidence import CallTensors, Deviation
from opgap.tasks.engine.compare.groups import Group
from opgap.tasks.graphs.evaluation import Evaluation, State, Steps
from opgap.tasks.graphs.operators import is_random

Errors = Mapping[Group, Callable[[], Iterable[Deviation | None]]]
_BYTES_AT_ONCE = 128 << 20


def with_errors(tensors: CallTensors, errors: Errors, state: State | None = None) -> Evaluation:
    """The float program at one call. `state` is what the errors of earlier calls have left."""
    order, at = tensors.evidence.order, {group.reference_node: it for group, it in errors.items()}
    first = 0 if state else min(order[node] for node in at)
    # A loop asks again at every step.
    remembered = len(at) if tensors.evidence.reference.loop_of else 0
    changes = functools.lru_cache(remembered)(lambda node: [*filter(None, at[node]())])

    def known(node: Node) -> torch.Tensor | None:
        is_unaffected = order[node] < first or (is_random(node) and node not in at)
        return tensors.reference_value(node) if is_unaffected else None

    def adjust(node: Node, value: torch.Tensor, steps: Steps) -> torch.Tensor:
        for change in changes(node) if node in at else ():
            value = change.at(steps).apply(value)
        return value

    program, before = tensors.evidence.reference, state or tensors.reference_state.before
    return Evaluation(program, tensors.inputs, known, adjust, before)


def each_with_errors(
    tensors: CallTensors, trials: Sequence[Errors], is_language_model: bool
) -> Iterator[Evaluation]:
    """A language model's trials go through it side by side, each with its own logits and caches."""
    width = 1
    if is_language_model:
        program = tensors.evidence.reference
        held = (*tensors.outputs, *(program.constants[it] for it in program.state))
        width += _BYTES_AT_ONCE // (1 + sum(getattr(it, "nbytes", 0) for it in held))
    for start in range(0, len(trials), width):
        evaluations = [with_errors(tensors, it) for it in trials[start : start + width]]
        Evaluation.advance_together(evaluations)
        yield from evaluations
