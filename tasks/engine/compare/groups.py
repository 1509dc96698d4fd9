"""A group: the operators between one tap and the taps before it."""

from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from opgap.artifacts.records import Tap
from opgap.artifacts.tables.rows import HandleRow
from opgap.tasks.graphs.operators import (
    base_name,
    is_compute,
    is_control_flow,
    is_quantize,
    is_random,
    node_ids,
    producer,
    results_of,
    subgraphs,
    yields_tensor,
)
from opgap.tasks.graphs.program import Program
from opgap.tasks.graphs.scalars import dtype_of, is_symbolic
from opgap.tasks.graphs.tags import HANDLE, INSERTED, ROLE, STANDS_FOR, get_tag, set_tag


@dataclass(frozen=True, eq=False)
class Group:
    tap: Tap
    node: Node
    """The tapped node, in the target's program."""
    reference_node: Node
    """The node with the same value in the float program."""
    handles: tuple[int, ...]
    is_random: bool
    reads: tuple[Node, ...]
    """The tapped nodes and placeholders that feed it."""
    narrowed_to: torch.dtype | None
    """The dtype that the device works on it in, whatever the program's dtypes say."""
    quantizers: tuple[Node, ...]
    """The quantize nodes in it."""
    writes: str | None = None
    """The buffer or input that it ends in."""
    frozen: frozenset[str] = frozenset()
    """The buffers that it reads in the float model, and has as constants in the target's."""
    factors: torch.Tensor | None = None
    """What a cure's weights have divided its channels by."""

    @property
    def step(self) -> float | None:
        """Of its quantizer, in the float model's terms, for the coarsest channel."""
        widest = 1.0 if self.factors is None else float(self.factors.max())
        return self.tap.scale and self.tap.scale * widest

    @property
    def quantizes_inside(self) -> bool:
        return any(node is not self.node for node in self.quantizers)

    @property
    def dtype(self) -> torch.dtype:
        return dtype_of(self.node)

    @property
    def rounds_as(self) -> torch.dtype:
        return self.narrowed_to or self.dtype if self.dtype.is_floating_point else self.dtype

    def dequantize(self, value: torch.Tensor) -> torch.Tensor:
        """A tensor of the target's, as the float model would hold it."""
        if self.tap.scale is not None:
            value = (value.float() - (self.tap.zero_point or 0)) * self.tap.scale
        return value if self.factors is None else value * self.factors

    def rescaled(self, value: Any) -> Any:
        return value if self.factors is None or value is None else value / self.factors

    def narrow(self, value: torch.Tensor) -> torch.Tensor:
        is_float = isinstance(value, torch.Tensor) and value.is_floating_point()
        return (
            value.to(self.narrowed_to).to(value.dtype) if is_float and self.narrowed_to else value
        )

    def represent(self, value: torch.Tensor) -> torch.Tensor:
        """A float tensor as the target would hold it at this tap."""
        if self.tap.is_symbolic:
            return value
        value = self.rescaled(value)
        if self.tap.scale is None:
            return self.narrow(value).to(self.dtype)
        assert callable(self.node.target)
        quantized: torch.Tensor = self.node.target(value, *self.node.args[1:], **self.node.kwargs)
        return quantized


def find_groups(
    target: Program,
    reference: Program,
    taps: Sequence[Tap],
    narrowed: Mapping[int, torch.dtype],
    writes: Sequence[HandleRow] = (),
    factors: Mapping[int, torch.Tensor] = {},
) -> list[Group]:
    """Of one method."""
    by_id = {node_id: node for node, node_id in node_ids(target.exported.graph_module).items()}
    by_handle = {
        (get_tag(node, HANDLE), producer(node)[1]): node
        for node in reference.calls
        if yields_tensor(node) or is_symbolic(node)
    }
    ends = [
        (it, by_id[it.node_id], by_handle[it.debug_handle, it.output_index], None) for it in taps
    ]
    nodes, reference_nodes = {end[1] for end in ends}, {end[2] for end in ends}
    groups = []
    for tap, node, reference_node, name in (*ends, *_ends_of_writes(target, reference, writes)):
        # From the float program, which still has what quantization folded into the weights.
        members, border = _walk_back(reference, reference_node, reference_nodes)
        handles = tuple(sorted({get_tag(member, HANDLE) for member in members}))
        inside, reads = _walk_back(target, node, nodes)
        dtypes = (narrowed[handle] for handle in handles if handle in narrowed)
        is_float = tap.scale is None and not tap.is_symbolic
        groups.append(
            Group(
                tap,
                node,
                reference_node,
                handles,
                is_random=any(map(is_random, members)),
                reads=reads,
                narrowed_to=next(dtypes, None) if is_float else None,
                quantizers=tuple(sorted(filter(is_quantize, inside), key=str)),
                writes=name,
                factors=factors.get(tap.debug_handle),
                frozen=frozenset(_from_state(reference, border) - _from_state(target, reads)),
            )
        )
    return groups


def _ends_of_writes(
    target: Program, reference: Program, writes: Sequence[HandleRow]
) -> Iterator[tuple[Tap, Node, Node, str]]:
    for row in writes:
        name, handle = str(row.writes), row.debug_handle
        if (node := target.write(name)) and (reference_node := reference.write(name)):
            set_tag(reference_node, HANDLE, handle)
            tap = Tap(
                node_id=name,
                debug_handle=handle,
                output_index=0,
                pattern="",
                is_model_output=False,
                method=row.method,
            )
            yield tap, node, reference_node, name


def _from_state(program: Program, nodes: Iterable[Node]) -> set[str]:
    """The buffers among the nodes, or behind those that are computed from buffers alone."""
    return {name for node in nodes for name in program.made_of_buffers.get(node, ())}


def lost_operators(target: Program, reference: Program) -> set[int]:
    """The handles of operators that the target's program should have, and lacks."""
    own = [node for node in target.calls if get_tag(node, ROLE) != INSERTED]
    present = {get_tag(node, HANDLE) for node in own}
    present.update(key[0] for node in own if (key := get_tag(node, STANDS_FOR)))
    needed = (node for node in reference.calls if node in reference.varying and is_compute(node))
    return {get_tag(node, HANDLE) for node in needed} - present


def _walk_back(
    program: Program, last: Node, tapped: Container[Node]
) -> tuple[set[Node], tuple[Node, ...]]:
    """The calls behind `last` as far as the taps before it, and the nodes where they end."""
    inside, pending = {last}, [last]
    border: dict[Node, None] = {}
    while pending:
        for source in _behind(program, pending.pop(), tapped):
            if source in tapped or source.op != "call_function":
                border[source] = None
            elif source not in inside:
                inside.add(source)
                pending.append(source)
    return inside, tuple(border)


def _behind(program: Program, node: Node, tapped: Container[Node]) -> list[Node]:
    # A size tells nothing of the values in the tensor that it is read from.
    if base_name(node).startswith("sym_size"):
        return []
    if node in program.operands:
        return [program.outside(node)]
    # Where a branch or a body can have no taps, its operators are measured with what calls it.
    results = (result for branch in subgraphs(node) for result in results_of(branch.graph))
    untapped = [
        result
        for result in (results if is_control_flow(node) else ())
        if isinstance(result, Node) and result.op == "call_function" and result not in tapped
    ]
    return [*program.sources(node), *untapped]
