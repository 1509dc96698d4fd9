"""One call's tensors, and the three gaps of each group on it."""

import functools
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.fx import Node

from opgap.artifacts.facts import Interface
from opgap.artifacts.tables.tensors import TensorKey, TensorKind, TensorReader
from opgap.configs.precisions import Precision
from opgap.tasks.engine.compare.groups import Group
from opgap.tasks.engine.compare.half.evaluation import HalfArithmetic, InHalf
from opgap.tasks.graphs.evaluation import (
    Adjust,
    Evaluation,
    Known,
    State,
    Steps,
    known_except,
    unchanged,
)
from opgap.tasks.graphs.gaps import Gap, measure
from opgap.tasks.graphs.layouts import lay_out
from opgap.tasks.graphs.operators import (
    is_dequantize,
    is_loop,
    is_static_quantize,
    producer,
    yields_tensor,
)
from opgap.tasks.graphs.program import Program
from opgap.tasks.graphs.scalars import is_symbolic
from opgap.tasks.graphs.tags import HANDLE, get_tag
from opgap.tasks.graphs.tensors import as_tensor, from_row, same_values

_RECENT_TENSORS = 16
_SATURATION_SHARE = 0.1


@dataclass(frozen=True)
class Evidence:
    """Everything that is known of one method of a cell."""

    reference: Program
    target: Program
    groups: dict[Node, Group]
    """By the tapped node."""
    interface: Interface
    precision: Precision
    casts_to: str | None
    inputs: TensorReader
    reference_tensors: Sequence[TensorReader]
    device_tensors: TensorReader
    in_half: Collection[Node] = ()
    """The target's nodes that the device may compute with fp16 arithmetic."""

    @functools.cached_property
    def groups_by_reference(self) -> dict[Node, Group]:
        return {group.reference_node: group for group in self.groups.values()}

    @functools.cached_property
    def order(self) -> dict[Node, int]:
        """Where each node's effects begin. In a loop, they reach all of the next step."""
        program, order = self.reference, dict[Node, int]()
        for index, node in enumerate(program.calls):
            loops = [it for it in (node, *program.around(node)) if is_loop(it)]
            order[node] = order.setdefault(loops[-1], index) if loops else index
        return defaultdict(lambda: len(program.calls), order)


@dataclass(frozen=True)
class States:
    """The buffers before a call, and those and the written inputs after it."""

    before: State
    after: Callable[[str], torch.Tensor | None]
    unknown: Collection[str] = ()
    """Those whose value before the call could not be seen."""


@dataclass(frozen=True)
class Deviation:
    """An error, as the right and the wrong value of one group on the same inputs."""

    right: torch.Tensor
    wrong: torch.Tensor

    def gap(self, step: float | None = None) -> Gap:
        return measure(self.right, self.wrong, step)

    def at(self, steps: Steps) -> "Deviation":
        """Of an operator in a loop, at one step."""
        return Deviation(self.right[steps], self.wrong[steps]) if steps else self

    def apply(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return self.wrong.item()
        right, wrong = self.right.to(value.dtype), self.wrong.to(value.dtype)
        if not value.shape == right.shape == wrong.shape:
            return wrong
        is_same = same_values(right, wrong)
        if not value.is_floating_point():
            return torch.where(is_same, value, wrong)
        # Not value + (wrong - right): beside an attention mask of -3e38, that would cancel to 0.
        shifted = torch.where(value == right, wrong, wrong + (value - right))
        return torch.where(is_same, value, shifted)


class CallTensors:
    def __init__(
        self,
        evidence: Evidence,
        number: int,
        call: int,
        tensors: Sequence[torch.Tensor],
        reference: States,
        device: States,
    ) -> None:
        self.evidence, self.number, self.call = evidence, number, call
        self.reference_state, self.device_state = reference, device
        self.inputs = lay_out(evidence.interface.arguments, tensors)
        self._target_inputs = lay_out(evidence.interface.arguments, tensors, evidence.casts_to)
        # Groups are visited in order, and mostly read what was just produced.
        self._read = functools.lru_cache(_RECENT_TENSORS)(partial(_read_value, number, call))

    @functools.cached_property
    def outputs(self) -> list[Any]:
        """The float program's."""
        written = self.evidence.interface.written_inputs
        return self.in_reference(self.reference_value).outputs(written)

    def in_reference(self, known: Known, adjust: Adjust = unchanged) -> Evaluation:
        program, state = self.evidence.reference, self.reference_state.before
        return Evaluation(program, self.inputs, known, adjust, state)

    def in_target(self, known: Known) -> Evaluation:
        program, state = self.evidence.target, self.device_state.before
        return Evaluation(program, self._target_inputs, known, state=state)

    def reference_value(self, node: Node) -> Any:
        """What the float model had at one of its nodes: a tensor, a number, or None."""
        if node in self.evidence.reference.operands:
            group = self.evidence.groups_by_reference.get(node)
            return self.reference_state.after(group.writes) if group and group.writes else None
        if not (yields_tensor(node) or is_symbolic(node)):
            return None
        kind = "symbolic" if is_symbolic(node) else "operator"
        key = kind, get_tag(node, HANDLE), producer(node)[1]
        values = (self._read(reader, *key) for reader in self.evidence.reference_tensors)
        return next((value for value in values if value is not None), None)

    def device_value(self, node: Node) -> Any:
        """What the device had at a node of the target's program, not dequantized."""
        group = self.evidence.groups.get(node)
        if group is None:
            return None
        if group.writes:
            target, written = self.evidence.target, self.device_state.after(group.writes)
            if written is None and target.outside(node) in target.inputs:
                # The quantizer has dropped the write, so the input stays as it came.
                return self._target_inputs[target.inputs.index(target.outside(node))]
            return written
        tap, reader = group.tap, self.evidence.device_tensors
        return self._read(reader, tap.kind, tap.debug_handle, tap.output_index)

    def why_unmeasured(self, group: Group) -> str | None:
        if not self.in_target(self.device_value).is_reached(group.node):
            return "no sample takes its branch"
        hidden = (self.evidence.target.buffers.get(it) for it in self.device_state.unknown)
        is_hidden = group.writes and self.device_value(group.node) is None
        if is_hidden or any(node in group.reads for node in hidden):
            return "the program does not show this state"
        return None

    def accumulated(self, group: Group) -> Deviation | None:
        """The device against the float model. None if the float model took another branch."""
        right = self.reference_value(group.reference_node)
        return None if right is None else Deviation(as_tensor(right), self._on_device(group))

    def local(self, group: Group) -> Deviation:
        """The device against the target's own operators in PyTorch, on the device's inputs."""
        expected = self.in_target(known_except(group.node, self.device_value)).value(group.node)
        return Deviation(group.dequantize(as_tensor(expected)), self._on_device(group))

    def in_half(self, group: Group) -> tuple[Deviation, int] | None:
        """What fp16 arithmetic is expected to do to it, and the length of its worst sum."""
        arithmetic = HalfArithmetic(self.evidence.in_half)
        given = (
            self.evidence.target,
            self._target_inputs,
            known_except(group.node, self.device_value),
        )
        changed = InHalf(arithmetic, *given, state=self.device_state.before).value(group.node)
        if arithmetic.worst is None:
            return None
        wrong = group.dequantize(as_tensor(changed))
        return Deviation(self.local(group).right, wrong), arithmetic.worst.terms

    def quantization(self, group: Group) -> Deviation | None:
        """The group in the target's precision against the group in float.

        Both get the float model's tensors as their producers would round them, so that each
        quantizer's cost is charged to one group.
        """
        evidence = self.evidence
        if evidence.precision.is_full or group.tap.is_symbolic:
            return None
        if self.reference_value(group.reference_node) is None:
            return None

        def rounded(node: Node) -> torch.Tensor | None:
            source = evidence.groups_by_reference.get(node)
            value = self._represented(source.node) if source else None
            if source is None or value is None or source.tap.is_symbolic:
                return value
            return source.dequantize(value).to(node.meta["val"].dtype)

        last = group.reference_node
        right = self.in_reference(known_except(last, rounded)).value(last)
        wrong = self._in_precision(group).value(group.node)
        return Deviation(as_tensor(right), group.dequantize(as_tensor(wrong)))

    def quantized_alone(self, group: Group) -> Deviation:
        """With its producers left in float, against the float model."""
        evidence = self.evidence

        def unrounded(node: Node) -> Any:
            source = evidence.groups.get(node.all_input_nodes[0]) if is_dequantize(node) else None
            if source is None:
                return self._represented(node)
            return source.rescaled(self.reference_value(source.reference_node))

        known, state = known_except(group.node, unrounded), self.reference_state.before
        evaluation = Evaluation(evidence.target, self._target_inputs, known, state=state)
        wrong = evaluation.value(group.node)
        return Deviation(self.reference_value(group.reference_node), group.dequantize(wrong))

    def saturation(self, group: Group) -> tuple[float, float] | None:
        """A value far beyond the range of one of its quantizers, and where that range ends."""
        evaluation = self._in_precision(group)
        for node in filter(is_static_quantize, group.quantizers):
            source, scale, zero_point, low, high = list[Any](node.args[:5])
            value = self.reference_value(group.reference_node) if node is group.node else None
            value = evaluation.value(source) if value is None else group.rescaled(value)
            bounds = (low - zero_point) * scale, (high - zero_point) * scale
            slack = _SATURATION_SHARE * (bounds[1] - bounds[0])
            for peak, bound, side in zip(torch.aminmax(value), bounds, (-1, 1), strict=True):
                if side * (peak - bound) > slack:
                    return float(peak), bound
        return None

    def in_float(self, group: Group) -> Any:
        """Computes the group again in the float model, from that model's own tensors."""

        def known(node: Node) -> torch.Tensor | None:
            return self.reference_value(node) if node in self.evidence.groups_by_reference else None

        last = group.reference_node
        return self.in_reference(known_except(last, known)).value(last)

    def _represented(self, node: Node) -> torch.Tensor | None:
        source = self.evidence.groups.get(node)
        value = self.reference_value(source.reference_node) if source else None
        return None if source is None or value is None else source.represent(value)

    def _in_precision(self, group: Group) -> Evaluation:
        """The target's program, with the float model's tensors as the target would hold them."""
        narrow = (lambda value: value) if self.evidence.precision.is_quantized else group.narrow
        return Evaluation(
            self.evidence.target,
            [narrow(value) for value in self._target_inputs],
            known_except(group.node, self._represented),
            lambda node, value, steps: narrow(value),
            self.reference_state.before,
        )

    def _on_device(self, group: Group) -> torch.Tensor:
        value = self.device_value(group.node)
        assert value is not None
        return group.dequantize(as_tensor(value))


class JoinedCalls(CallTensors):
    """Several of a decoder's calls as one, which no device has made. It has only float tensors."""

    def reference_value(self, node: Node) -> Any:
        return self._in_float.value(node)

    @functools.cached_property
    def _in_float(self) -> Evaluation:
        return self.in_reference(lambda node: None)


def _read_value(
    sample: int, call: int, reader: TensorReader, kind: TensorKind, handle: int, index: int
) -> Any:
    row = reader.get(TensorKey(kind, sample, handle, index, call))
    if row is None:
        return None
    return from_row(row).item() if kind == "symbolic" else from_row(row)
