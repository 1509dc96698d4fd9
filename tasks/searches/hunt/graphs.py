"""A small model as plain data, which can be run, cut, joined and stored."""

import io
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from operator import attrgetter
from typing import Any, Literal, NamedTuple

import torch

from opgap.artifacts.formats import FORMAT, require_known_format
from opgap.tasks.compat.pytorch import OpOverload, pytree, schema_of

CALLS = 3
"""The second is at the smaller size, so that what it leaves behind shows in the third."""
SMALLER_CALL = 1
WRITE = "copy_.default"
HELD = ("weight", "bias", "running_mean", "running_var")
_IDLE = ("device", "layout", "pin_memory")
Role = Literal["input", "weight", "state"]
Values = dict[str, torch.Tensor]


@dataclass(frozen=True)
class Value:
    """A leaf or a step's result, by name."""

    name: str


class Leaf(NamedTuple):
    role: Role
    tensor: torch.Tensor
    smaller: tuple[int, ...] | None = None
    """Its other shape, if it is dynamic."""

    def in_call(self, call: int) -> torch.Tensor:
        """The same values in other places, so that they stay in each operator's domain."""
        whole = self.tensor
        if self.role != "input" or not call:
            return whole.clone()
        moved = whole.flatten().roll(call).reshape(whole.shape)
        if self.smaller and call == SMALLER_CALL:
            moved = moved[tuple(map(slice, self.smaller))]
        order = whole.dim_order()
        return torch.empty_permuted(moved.shape, order, dtype=whole.dtype).copy_(moved)


class Step(NamedTuple):
    op: str
    """An ATen operator, as in 'conv2d.default'."""
    arguments: Mapping[str, Any]
    pick: int | None = None
    """Which of its results counts, if it has several."""

    @property
    def name(self) -> str:
        return self.op.partition(".")[0]

    @property
    def sources(self) -> list[str]:
        return [it.name for it in pytree.tree_leaves(self.arguments) if isinstance(it, Value)]

    def call(self, values: Mapping[str, torch.Tensor]) -> Any:
        arguments = pytree.tree_map_only(Value, lambda it: values[it.name], {**self.arguments})
        # As a user's code would: export keeps a keyword as one, and passes only look at positions.
        given = []
        for parameter in parameters_of(self.op):
            if arguments and not parameter.kwarg_only:
                is_needed = any(it.name in arguments for it in _positional(self.op))
                given += [arguments.pop(parameter.name, parameter.default_value)] * is_needed
        result = operator_named(self.op)(*given, **arguments)
        return result if self.pick is None else result[self.pick]

    def reading(self, old: str, new: str) -> "Step":
        renamed = pytree.tree_map_only(
            Value, lambda it: Value(new) if it.name == old else it, {**self.arguments}
        )
        return self._replace(arguments=renamed)


def operator_named(op: str) -> OpOverload:
    found: OpOverload = attrgetter(op)(torch.ops.aten)
    return found


def parameters_of(op: str) -> list[Any]:
    return [*schema_of(operator_named(op)).arguments]


def _positional(op: str) -> list[Any]:
    return [it for it in parameters_of(op) if not it.kwarg_only]


def step_of(target: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Step:
    """With only the arguments that differ from their defaults."""
    parameters = {it.name: it for it in schema_of(target).arguments}
    given = {**dict(zip(parameters, args, strict=False)), **kwargs}
    own = {
        name: [*it] if isinstance(it, list | tuple) else it
        for name, it in given.items()
        if name not in _IDLE
        if not (parameters[name].has_default_value() and _is_same(it, parameters[name]))
    }
    return Step(str(target).removeprefix("aten."), own)


def _is_same(value: object, parameter: Any) -> bool:
    return not isinstance(value, torch.Tensor) and value == parameter.default_value


@dataclass(frozen=True)
class Graph:
    leaves: Mapping[str, Leaf] = field(default_factory=dict)
    steps: Mapping[str, Step] = field(default_factory=dict)
    """In order. A write to the state comes last."""
    outputs: tuple[str, ...] = ()
    scheme: str = ""
    """The way to quantize it, if that is not its target's own."""

    @property
    def inputs(self) -> dict[str, Leaf]:
        return {name: it for name, it in self.leaves.items() if it.role == "input"}

    @property
    def is_dynamic(self) -> bool:
        return any(it.smaller for it in self.leaves.values())

    @property
    def has_state(self) -> bool:
        return any(it.op == WRITE for it in self.steps.values())

    def samples(self) -> list[tuple[torch.Tensor, ...]]:
        return [tuple(it.in_call(call) for it in self.inputs.values()) for call in range(CALLS)]

    def run(self, adjust: Callable[[torch.Tensor], torch.Tensor] = lambda it: it) -> list[Values]:
        """Every value of each call. `adjust` may change each leaf and each result."""
        held = {name: adjust(it.in_call(0)) for name, it in self.leaves.items()}
        calls = []
        for sample in self.samples():
            values = held | dict(zip(self.inputs, map(adjust, sample), strict=True))
            for name, step in self.steps.items():
                if step.op == WRITE:
                    state, new = step.sources
                    held[state] = values[state].clone().copy_(values[new])
                    values[state] = values[name] = held[state]
                else:
                    values[name] = adjust(step.call(values))
            calls.append(values)
        return calls

    def only(self, names: Collection[str]) -> "Graph":
        """What those steps read from others becomes an input, and what others read an output."""
        steps = {name: it for name, it in self.steps.items() if name in names}
        inside, outside = (
            {it for name, step in self.steps.items() for it in step.sources if (name in steps) == b}
            for b in (True, False)
        )
        calls, written = self.run(), {it.sources[0] for it in steps.values() if it.op == WRITE}
        leaves = {
            name: self.leaves[name]
            if name in self.leaves and (self.leaves[name].role != "state" or name in written)
            else as_input([it[name] for it in calls])
            for name in (*self.leaves, *self.steps)
            if name in inside and name not in steps
        }
        outputs = (it for it in steps if it in self.outputs or it in outside or it not in inside)
        computed = tuple(it for it in outputs if steps[it].op != WRITE)
        return replace(self, leaves=leaves, steps=steps, outputs=computed)

    def having(self, name: str, step: Step) -> "Graph":
        """In place of the step of that name, without the leaves that nothing reads any more."""
        changed = replace(self, steps={**self.steps, name: step})
        return changed.only(changed.steps)

    def encode(self) -> bytes:
        def plain(value: Any) -> Any:
            if isinstance(value, torch.dtype | torch.memory_format):
                return {"torch": str(value).removeprefix("torch.")}
            return {"value": value.name} if isinstance(value, Value) else value

        steps = {name: tuple(it) for name, it in self.steps.items()}
        leaves = {name: tuple(it) for name, it in self.leaves.items()}
        fields = pytree.tree_map(plain, {**vars(self), "steps": steps, "leaves": leaves})
        torch.save({"format": FORMAT, **fields}, content := io.BytesIO())
        return content.getvalue()

    @classmethod
    def decode(cls, content: bytes) -> "Graph":
        def is_coded(value: Any) -> bool:
            return isinstance(value, dict) and [*map(type, value.values())] == [str]

        def restored(value: Any) -> Any:
            if not is_coded(value):
                return value
            return Value(value["value"]) if "value" in value else getattr(torch, value["torch"])

        fields = torch.load(io.BytesIO(content), weights_only=True)
        require_known_format(fields["format"], "A hunt's graph")
        steps = {
            name: Step(
                op, {it: pytree.tree_map(restored, own[it], is_leaf=is_coded) for it in own}, pick
            )
            for name, (op, own, pick) in fields["steps"].items()
        }
        leaves = {name: Leaf(*it) for name, it in fields["leaves"].items()}
        return cls(leaves, steps, fields["outputs"], fields["scheme"])


def joined(graphs: Iterable[Graph]) -> Graph:
    """Side by side. No two may share a name."""
    whole = Graph()
    for it in graphs:
        both = {**whole.leaves, **it.leaves}, {**whole.steps, **it.steps}
        whole = Graph(*both, whole.outputs + it.outputs, it.scheme)
    return whole


def as_input(calls: Sequence[torch.Tensor]) -> Leaf:
    """Inside a program, no other strides than these reach an operator."""
    first, smaller = calls[0], calls[SMALLER_CALL].shape
    layout = (
        torch.channels_last if layout_name(first) == "channels_last" else torch.contiguous_format
    )
    own = first.clone(memory_format=layout)
    return Leaf("input", own, None if smaller == first.shape else tuple(smaller))


def layout_name(tensor: torch.Tensor) -> str:
    if tensor.dim_order() == tuple(range(tensor.dim())):
        return "contiguous"
    return "channels_last" if tensor.dim_order() == (0, 2, 3, 1) else "transposed"


class Operator(torch.nn.Module):
    """A module for each step, whose path then shows where the step's nodes end up."""

    def __init__(self, step: Step) -> None:
        super().__init__()
        self.step = step

    def forward(self, values: Values) -> Any:
        return self.step.call(values)


class Model(torch.nn.Module):
    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self.inputs, self.outputs = [*graph.inputs], graph.outputs
        for name, leaf in graph.leaves.items():
            if leaf.role == "weight" and leaf.tensor.is_floating_point():
                self.register_parameter(name, torch.nn.Parameter(leaf.in_call(0), False))
            elif leaf.role != "input":
                self.register_buffer(name, leaf.in_call(0))
        for name, step in graph.steps.items():
            self.add_module(name, Operator(step))

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        values: Values = dict(zip(self.inputs, inputs, strict=True))
        values |= (*self.named_parameters(), *self.named_buffers())
        for name, operator in self.named_children():
            values[name] = operator(values)
        return tuple(values[it] for it in self.outputs)
