"""One sample's tensors, and the three gaps of each group on it."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from opgap.artifacts.records import Argument
from opgap.artifacts.tables.tensors import TensorKey, TensorKind, TensorReader
from opgap.configs.precisions import Precision
from opgap.tasks.engine.comparing.groups import Group
from opgap.tasks.engine.metrics import Gap, measure
from opgap.tasks.graphs.operators import producer, yields_tensor
from opgap.tasks.graphs.program import Evaluation, Program
from opgap.tasks.graphs.scalars import is_symbolic
from opgap.tasks.graphs.tags import HANDLE, get_tag
from opgap.tasks.graphs.tensors import as_tensor, from_row, lay_out, read_sequence

_RECENT_TENSORS = 16


@dataclass(frozen=True)
class Evidence:
    """Everything that is known of a cell."""

    reference: Program
    target: Program
    groups: dict[Node, Group]
    """By the tapped node."""
    arguments: Sequence[Argument]
    precision: Precision
    casts_to: str | None
    inputs: TensorReader
    reference_tensors: TensorReader
    device_tensors: TensorReader

    @functools.cached_property
    def groups_by_reference(self) -> dict[Node, Group]:
        return {group.reference_node: group for group in self.groups.values()}

    @functools.cached_property
    def order(self) -> dict[Node, int]:
        return {node: index for index, node in enumerate(self.reference.calls)}


@dataclass(frozen=True)
class Change:
    """An error, as the right and the wrong value of one group on the same inputs."""

    right: torch.Tensor
    wrong: torch.Tensor

    def gap(self, step: float | None = None) -> Gap:
        return measure(self.right, self.wrong, step)

    def apply(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return self.wrong.item()
        right, wrong = self.right.to(value.dtype), self.wrong.to(value.dtype)
        if not value.shape == right.shape == wrong.shape:
            return wrong
        is_same = (right == wrong) | (right.isnan() & wrong.isnan())
        if not value.is_floating_point():
            return torch.where(is_same, value, wrong)
        # Not value + (wrong - right): beside an attention mask of -3e38, that would cancel to 0.
        shifted = torch.where(value == right, wrong, wrong + (value - right))
        return torch.where(is_same, value, shifted)


class SampleTensors:
    """Those of a sample's first call, at which the state is as the programs have it."""

    def __init__(self, evidence: Evidence, number: int) -> None:
        self.evidence, self.number = evidence, number
        tensors = read_sequence(evidence.inputs, "input", number)
        self.inputs = lay_out(evidence.arguments, tensors)
        self._target_inputs = lay_out(evidence.arguments, tensors, evidence.casts_to)
        # Groups are visited in order, and mostly read what was just produced.
        self._read = functools.lru_cache(_RECENT_TENSORS)(functools.partial(_read_value, number))

    def reference_value(self, node: Node) -> Any:
        """What the float model had at one of its nodes: a tensor, a number, or None."""
        if not (yields_tensor(node) or is_symbolic(node)):
            return None
        kind = "symbolic" if is_symbolic(node) else "operator"
        reader = self.evidence.reference_tensors
        return self._read(reader, kind, get_tag(node, HANDLE), producer(node)[1])

    def device_value(self, node: Node) -> Any:
        """What the device had at a node of the target's program, not dequantized."""
        group = self.evidence.groups.get(node)
        if group is None:
            return None
        tap = group.tap
        return self._read(
            self.evidence.device_tensors, tap.kind, tap.debug_handle, tap.output_index
        )

    def device_reached(self, group: Group) -> bool:
        evaluation = Evaluation(self.evidence.target, self._target_inputs, self.device_value)
        return evaluation.is_reached(group.node)

    def accumulated(self, group: Group) -> Change | None:
        """The device against the float model. None if the float model took another branch."""
        reference = self.reference_value(group.reference_node)
        return None if reference is None else Change(as_tensor(reference), self._on_device(group))

    def local(self, group: Group) -> Change:
        """The device against the target's own operators in PyTorch, on the device's inputs."""
        expected = recompute(
            self.evidence.target, self._target_inputs, self.device_value, group.node
        )
        return Change(group.dequantize(expected), self._on_device(group))

    def quantization(self, group: Group) -> Change | None:
        """The group in the target's precision against the group in float.

        Both get the float model's tensors as their producers would round them, so that each
        quantizer's cost is charged to one group.
        """
        evidence = self.evidence
        if evidence.precision.is_full or group.tap.is_symbolic:
            return None
        if self.reference_value(group.reference_node) is None:
            return None

        def represented(node: Node) -> torch.Tensor | None:
            source = evidence.groups.get(node)
            value = self.reference_value(source.reference_node) if source else None
            return None if source is None or value is None else source.represent(value)

        def rounded(node: Node) -> torch.Tensor | None:
            source = evidence.groups_by_reference.get(node)
            value = represented(source.node) if source else None
            if source is None or value is None or source.tap.is_symbolic:
                return value
            return source.dequantize(value).to(node.meta["val"].dtype)

        right = recompute(evidence.reference, self.inputs, rounded, group.reference_node)
        narrow = (lambda value: value) if evidence.precision.is_quantized else group.narrow
        inputs = [narrow(value) for value in self._target_inputs]
        wrong = recompute(evidence.target, inputs, represented, group.node, narrow)
        return Change(right, group.dequantize(wrong))

    def in_float(self, group: Group) -> torch.Tensor:
        """Computes the group again in the float model, from that model's own tensors."""

        def known(node: Node) -> torch.Tensor | None:
            return self.reference_value(node) if node in self.evidence.groups_by_reference else None

        return recompute(self.evidence.reference, self.inputs, known, group.reference_node)

    def _on_device(self, group: Group) -> torch.Tensor:
        value = self.device_value(group.node)
        assert value is not None
        return group.dequantize(as_tensor(value))


def recompute(
    program: Program,
    inputs: Sequence[Any],
    known: Any,
    wanted: Node,
    narrow: Callable[[Any], Any] = lambda value: value,
) -> torch.Tensor:
    evaluation = Evaluation(
        program,
        inputs,
        lambda node: None if node is wanted else known(node),
        lambda node, value: narrow(value),
    )
    return as_tensor(evaluation.value(wanted))


def _read_value(
    sample: int, reader: TensorReader, kind: TensorKind, handle: int, index: int
) -> Any:
    row = reader.get(TensorKey(kind, sample, handle, index))
    if row is None:
        return None
    return from_row(row).item() if kind == "symbolic" else from_row(row)
