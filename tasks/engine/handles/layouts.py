"""What the graph says of each output: the parts that it joins, and the scores that decide it."""

import functools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.fx import Node, map_arg

from opgap.artifacts.facts import OutputLayout, OutputPart
from opgap.artifacts.report.wording import operators_text
from opgap.artifacts.tables.rows import HandleRow
from opgap.artifacts.tables.tensors import TensorKey, TensorWriter
from opgap.tasks.graphs.evaluation import Evaluation
from opgap.tasks.graphs.operators import (
    CASTS,
    base_name,
    is_getitem,
    is_identity,
    is_join,
    is_quantization,
    is_rearrangement,
    is_selection,
    producer,
    yields_tensor,
)
from opgap.tasks.graphs.program import Methods, Program
from opgap.tasks.graphs.samples import ModelData
from opgap.tasks.graphs.tags import HANDLE, get_tag
from opgap.tasks.graphs.tensors import to_row

_MOST_ALIKE, _MOST_FACTORS, _OTHER_SCALE = 4, 8, 8.0
_NO_PART = -1
_RESHAPES = ("view", "reshape", "flatten", "_unsafe_view", "clone", "contiguous", *CASTS)
_Operand = tuple[Node, Node]
"""A join, and one of the tensors that it joins."""


def record_layouts(
    model: ModelData, methods: Methods, operators: Sequence[HandleRow], path: Path
) -> tuple[OutputLayout, ...]:
    """Writes, for each joined output, a tensor that gives the part of every element."""
    rows, layouts = {row.debug_handle: row for row in operators}, []
    with TensorWriter(path) as writer:
        for name, program in methods.items():
            for index, node in enumerate(program.outputs):
                joined = _Joined(program, node, rows)
                if joined.parts:
                    _write_maps(writer, model, name, index, joined)
                layout = OutputLayout(
                    method=name,
                    output=index,
                    parts=joined.parts,
                    scores=_scores_behind(node),
                    unflattened=_shape_before_flattening(node),
                )
                layouts += [layout] * bool(layout.parts or layout.scores or layout.unflattened)
    return tuple(layouts)


def _write_maps(
    writer: TensorWriter, model: ModelData, method: str, output: int, joined: "_Joined"
) -> None:
    """Only the first call's, unless the shapes vary."""
    facts, by_shapes = model.facts, dict[str, torch.Tensor]()
    for number, sample in enumerate(model.samples(facts.samples_at(None))):
        for turn in (at for at, it in enumerate(facts.calls_of(number)) if it == method):
            inputs = sample[turn].inputs
            shapes = str([it.shape if it.dim() else it for it in inputs if torch.is_tensor(it)])
            if shapes not in by_shapes:
                by_shapes[shapes] = joined.part_map(inputs)
            key = TensorKey("output", number, None, output, turn)
            writer.write(to_row(key, by_shapes[shapes], method=method))
            if not facts.is_symbolic:
                return


class _Joined:
    """The way back from a float output to the tensors that are joined into it."""

    def __init__(self, program: Program, output: Node, rows: Mapping[int, HandleRow]) -> None:
        self._program, self._output, self._rows = program, output, rows
        is_float = yields_tensor(output) and output.meta["val"].is_floating_point()
        way = [*self._way_back(output, past_arithmetic=True)] if is_float else [output]
        self._scaled: dict[Node, torch.Tensor] = {}
        self._numbers: dict[_Operand, int] = {}
        self.parts: tuple[OutputPart, ...] = ()
        if is_float and is_join(way[-1]):
            groups = self._grouped([*dict.fromkeys(self._operands(way[-1]))])
            # A constant carries nothing of the input, so only the whole output answers for it.
            varying = [it for it in groups if it[0][1] in program.varying]
            self._numbers = {it: _NO_PART for own in groups for it in own}
            self._numbers |= {it: number for number, own in enumerate(varying) for it in own}
            self.parts = tuple(map(self._described, varying)) if len(groups) > 1 else ()
        for node in way[:-1] if not self.parts else ():
            if (is_small := _small_factors(program, node)) is not None:
                self._scaled[node], handle = is_small.float(), get_tag(node, HANDLE)
                name = f"the part that {operators_text([rows[handle]])} scales"
                self.parts = tuple(
                    OutputPart(name=f"{name} {it}", join=handle) for it in ("most", "least")
                )
                break

    def part_map(self, inputs: Sequence[Any]) -> torch.Tensor:
        """Of length 1 along each axis on which the part does not depend."""
        real = Evaluation(self._program, inputs)

        def shape_of(node: Node) -> Sequence[int]:
            shape: Sequence[int] = node.meta["val"].shape
            return shape if all(type(it) is int for it in shape) else real.value(node).shape

        def of_operand(join: Node, node: Node) -> Any:
            number = self._numbers.get((join, node))
            if number is None:
                return numbers(node)
            return torch.full(shape_of(node), float(number))

        @functools.cache
        def numbers(node: Node) -> Any:
            """The graph's own operators move the parts' numbers as they move the values."""
            if node in self._scaled:
                return self._scaled[node].expand(shape_of(node))
            if is_join(node):
                moved = {it: of_operand(node, it) for it in _joined_by(node)}
            else:
                source = self._source(node, past_arithmetic=True)
                assert source is not None
                if not self._moves(node):
                    return numbers(source).expand(shape_of(node))
                moved = {source: numbers(source)}
            args, kwargs = map_arg(
                (node.args, node.kwargs),
                lambda it: _dense(moved[it]) if it in moved else real.value(it),
            )
            assert callable(node.target)
            return node.target(*args, **kwargs)

        found: torch.Tensor = numbers(self._output).to(torch.int16)
        for axis in range(found.dim() if found.numel() else 0):
            first = found.narrow(axis, 0, 1)
            found = first if bool((found == first).all()) else found
        return found

    def _operands(self, join: Node) -> Iterator[_Operand]:
        for node in _joined_by(join):
            inner = self._behind(node)
            yield from self._operands(inner) if is_join(inner) else [(join, node)]

    def _behind(self, node: Node) -> Node:
        return [*self._way_back(node, past_arithmetic=False)][-1]

    def _way_back(self, node: Node | None, past_arithmetic: bool) -> Iterator[Node]:
        while node:
            yield node
            node = self._source(node, past_arithmetic)

    def _moves(self, node: Node) -> bool:
        is_fixed = self._program.varying.isdisjoint(node.all_input_nodes[1:])
        return _moves(node) or (is_selection(node) and is_fixed)

    def _source(self, node: Node, past_arithmetic: bool) -> Node | None:
        """The one tensor whose elements the node keeps apart."""
        if node.op != "call_function":
            return None
        is_copy = is_identity(node) or is_quantization(node) or base_name(node) in CASTS
        if is_copy or self._moves(node):
            return node.all_input_nodes[0]
        if base_name(node) == "copy":
            return node.all_input_nodes[-1]
        varying = [it for it in node.all_input_nodes if it in self._program.varying]
        is_pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ())
        return varying[0] if past_arithmetic and is_pointwise and len(varying) == 1 else None

    def _grouped(self, operands: Sequence[_Operand]) -> list[list[_Operand]]:
        """What a loop makes is one part, such as the steps of an RNN or a detector's scales."""
        alike: dict[object, list[_Operand]] = defaultdict(list)
        for operand in operands:
            row = self._row(operand)
            alike[(row.op, row.module, row.source) if row else operand].append(operand)
        groups: list[list[_Operand]] = []
        for own in alike.values():
            by_join: dict[Node, list[_Operand]] = defaultdict(list)
            for operand in own:
                by_join[operand[0]].append(operand)
            widths = {*map(len, by_join.values())}
            is_regular = len(widths) == 1 and max(widths) <= _MOST_ALIKE
            groups += [*map(list, zip(*by_join.values(), strict=True))] if is_regular else [own]
        return groups

    def _row(self, operand: _Operand) -> HandleRow | None:
        return self._rows.get(get_tag(self._behind(operand[1]), HANDLE))

    def _described(self, operands: Sequence[_Operand]) -> OutputPart:
        rows = [*dict.fromkeys(filter(None, map(self._row, operands)))]
        source = operators_text(rows[:1]) if rows else "an input"
        return OutputPart(name=f"the part from {source}", join=get_tag(operands[0][0], HANDLE))


def _small_factors(program: Program, node: Node) -> torch.Tensor | None:
    """Where a constant of a few values scales some elements far less than the others."""
    fixed = [it for it in node.all_input_nodes if it not in program.varying]
    if base_name(node) not in ("mul", "div") or len(fixed) != 1 or not yields_tensor(fixed[0]):
        return None
    sizes = (
        Evaluation(program, [None] * len(program.inputs)).value(fixed[0]).detach().double().abs()
    )
    sizes = 1 / sizes if base_name(node) == "div" and node.args[1] is fixed[0] else sizes
    levels = sizes[(sizes > 0) & sizes.isfinite()].unique()
    if not 1 < len(levels) <= _MOST_FACTORS:
        return None
    step, at = (levels[1:] / levels[:-1]).max(0)
    return torch.le(sizes, levels[at]) if step >= _OTHER_SCALE else None


def _shape_before_flattening(node: Node) -> tuple[int, ...] | None:
    """Its channels are no axis of the output any more."""
    shapes = [node.meta["val"].shape] if yields_tensor(node) else []
    while shapes and node.op == "call_function" and base_name(node) in _RESHAPES:
        node = node.all_input_nodes[0]
        shapes.append(node.meta["val"].shape)
    widest = max(shapes, key=len, default=())
    is_static = all(type(it) is int for it in widest)
    return tuple(widest) if shapes and is_static and len(widest) > len(shapes[0]) else None


def _joined_by(join: Node) -> list[Node]:
    given: Any = join.args[0] if isinstance(join.args[0], list | tuple) else join.args[:2]
    return [*given]


def _moves(node: Node) -> bool:
    return is_rearrangement(producer(node)[0])


def _dense(value: Any) -> Any:
    return value.contiguous() if isinstance(value, torch.Tensor) else value


def _scores_behind(node: Node) -> tuple[int, int] | None:
    """The handle and output index of what an argmax reads."""
    while node.op == "call_function" and (_moves(node) or base_name(node) in CASTS):
        node = node.all_input_nodes[0]
    choice, index = producer(node)
    is_choice = choice.op == "call_function" and (
        base_name(choice) == "argmax" or (base_name(choice) == "max" and is_getitem(node) and index)
    )
    scores, index = producer(choice.all_input_nodes[0]) if is_choice else (None, 0)
    return (handle, index) if scores and (handle := get_tag(scores, HANDLE)) else None
