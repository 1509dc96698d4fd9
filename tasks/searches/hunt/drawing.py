"""Draws a valid graph, by trying each step in PyTorch."""

import contextlib
import itertools
import random
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Literal

import torch

from opgap.tasks.compat.pytorch import pytree
from opgap.tasks.graphs.fusions import CLAMPS
from opgap.tasks.searches.hunt.catalog import DTYPES, Catalog
from opgap.tasks.searches.hunt.graphs import (
    HELD,
    WRITE,
    Graph,
    Leaf,
    Role,
    Step,
    Value,
    Values,
    parameters_of,
)
from opgap.tasks.searches.hunt.varying import SIZES, Fitting, Shape, redrawn, varied

Kind = Literal["static", "dynamic", "state"]
_TRIES, _MOST_ELEMENTS, _LARGEST_VALUE = 12, 20_000, 1e3
# These say where, and keep their dtype whatever the data's is.
_PLACES = ("index", "indices", "mask", "condition", "target", "attn_mask", "repeats")
_FUSED = (*CLAMPS, "clamp", "batch_norm")
_RANKS = (0, 1, 2, 2, 3, 3, 3, 4, 4, 4, 4, 4, 4, 4, 4, 5)


class Drawing:
    """One graph. Each of its names starts with `prefix`."""

    def __init__(
        self, catalog: Catalog, choose: Callable[[], str], draw: random.Random, prefix: str
    ) -> None:
        """`choose` gives the next operator to try."""
        self._catalog, self._choose, self._draw = catalog, choose, draw
        self._names = (f"{prefix}_{it}" for it in itertools.count())
        self._leaves, self._steps = dict[str, Leaf](), dict[str, Step]()
        self._values: Values = {}

    def graph(self, length: int, kind: Kind = "static", first: torch.Tensor | None = None) -> Graph:
        """It may be shorter, or even empty. With `first`, that is its only input."""
        draw, self._is_closed = self._draw, first is not None
        last = None if first is None else self._hold(Leaf("input", first))
        fused = [it for it in self._catalog if it.removesuffix(".default") in _FUSED]
        for _ in range(3 * length):
            if len(self._steps) < length:
                follows = self._steps and fused and draw.random() < 0.25
                last = self._add(draw.choice(fused) if follows else self._choose(), last) or last
        names = [*self._steps]
        also = [it for it in names[:-1] if draw.random() < 0.1]
        if kind == "state" and names:
            self._keep_state(names)
        graph = Graph(self._leaves, self._steps, (*names[-1:], *also))
        return _resized(graph, draw) if kind == "dynamic" and names else graph

    def _add(self, op: str, source: str | None) -> str | None:
        samples, given = self._catalog[op], self._values.get(source or "")
        # Most operators with a weight or a window take only one rank.
        alike = [it for it in samples if given is None or _first(it).dim() == given.dim()]
        for _ in range(_TRIES):
            sample = self._draw.choice(self._draw.choice([alike or samples] * 3 + [samples]))
            with contextlib.suppress(Exception):
                step, leaves = self._fitted(sample, source)
                values = self._values | {name: it.tensor for name, it in leaves.items()}
                if isinstance(result := step.call(values), list | tuple):
                    pick = self._draw.choice([0, *range(len(result))])
                    step, result = step._replace(pick=pick), result[pick]
                if _is_usable(result) and _has_room(step):
                    self._leaves |= leaves
                    self._steps[name := next(self._names)] = step
                    self._values = values | {name: result}
                    return name
        return None

    def _fitted(self, sample: Graph, source: str | None) -> tuple[Step, dict[str, Leaf]]:
        draw, step, leaves = self._draw, sample.steps["step"], dict[str, Leaf]()
        data = [
            it
            for name, own in step.arguments.items()
            if name not in (*HELD, *_PLACES)
            for it in _values_in(own)
        ]
        replaced = draw.choice([*data[:1] * 4, *data] or [Value(step.sources[0])])
        old = sample.leaves[replaced.name].tensor
        if source is None:
            leaves[source := next(self._names)] = Leaf("input", _start(old, draw))
        new = leaves[source].tensor if source in leaves else self._values[source]
        fitting = Fitting(tuple(old.shape), tuple(new.shape), draw)

        def operand(name: str, value: Value) -> Value:
            if value == replaced:
                return Value(source)
            own = sample.leaves[value.name].tensor
            dtype = new.dtype if own.dtype == old.dtype and name not in _PLACES else own.dtype
            shape = fitting.shape(tuple(own.shape))
            earlier = [
                k for k, it in self._values.items() if (it.shape, it.dtype) == (shape, dtype)
            ]
            if earlier and value in data and dtype.is_floating_point and draw.random() < 0.4:
                return Value(draw.choice(earlier))
            is_held = self._is_closed or draw.random() < (0.95 if name in HELD else 0.4)
            role: Role = "weight" if is_held else "input"
            leaves[leaf := next(self._names)] = Leaf(role, redrawn(own, shape, dtype, draw))
            return Value(leaf)

        arguments = {
            name: pytree.tree_map_only(Value, partial(operand, name), fitting.argument(name, own))
            for name, own in step.arguments.items()
        }
        for _ in range(draw.choice([0, 1, 1, 2, 3])):
            arguments = varied(step.op, arguments, self._catalog[step.op], new.dim(), draw)
        return Step(step.op, arguments), leaves

    def _hold(self, leaf: Leaf) -> str:
        self._leaves[name := next(self._names)], self._values[name] = leaf, leaf.tensor
        return name

    def _keep_state(self, names: list[str]) -> None:
        """Some steps each add a buffer to what they read, and each buffer keeps a later value."""
        draw, steps, writes = self._draw, dict[str, Step](), dict[str, Step]()
        for name, step in self._steps.items():
            source = self._values[step.sources[0]]
            kept = [
                k
                for k, it in self._values.items()
                if (it.shape, it.dtype) == (source.shape, source.dtype)
            ]
            if name == names[0] or draw.random() < 0.6:
                # A program does not hold a buffer's first value.
                state = self._hold(Leaf("state", torch.zeros(source.shape, dtype=source.dtype)))
                both = {"self": Value(step.sources[0]), "other": Value(state)}
                steps[total := next(self._names)] = Step("add.Tensor", both)
                step = step.reading(step.sources[0], total)
                new = draw.choice(
                    [
                        total,
                        *(
                            it
                            for it in kept
                            if it not in self._leaves or self._leaves[it].role != "weight"
                        ),
                    ]
                )
                writes[next(self._names)] = Step(WRITE, {"self": Value(state), "src": Value(new)})
            steps[name] = step
        self._steps = steps | dict(draw.sample([*writes.items()], len(writes)))


def _values_in(argument: object) -> list[Value]:
    return [it for it in pytree.tree_leaves(argument) if isinstance(it, Value)]


def _first(sample: Graph) -> torch.Tensor:
    return next(iter(sample.leaves.values())).tensor


def _start(sample: torch.Tensor, draw: random.Random) -> torch.Tensor:
    rank = draw.choice([sample.dim(), draw.choice(_RANKS)])
    shape: Shape = tuple(draw.choice(SIZES[:7] if rank > 4 else SIZES) for _ in range(rank))
    shape = (draw.choice([1, 1, shape[0] % 3 + 1]), *shape[1:]) if rank > 2 else shape
    shape = tuple(sample.shape) if draw.random() < 0.25 else shape
    dtype = draw.choice(DTYPES) if draw.random() < 0.12 else sample.dtype
    tensor, chance = redrawn(sample, shape, dtype, draw), draw.random()
    if chance < 0.2 and tensor.dim() == 4:
        return tensor.clone(memory_format=torch.channels_last)
    return tensor.mT.contiguous().mT if chance > 0.98 and tensor.dim() > 1 else tensor


def _has_room(step: Step) -> bool:
    """torch's layers refuse bounds in the wrong order, though its operators do not."""
    bounds = {it.name: it.default_value for it in parameters_of(step.op)} | {**step.arguments}
    return bool(bounds.get("min_val", 0) < bounds.get("max_val", 1))


def _is_usable(result: object) -> bool:
    if not (isinstance(result, torch.Tensor) and result.dtype in DTYPES):
        return False
    has_size = 0 < result.numel() <= _MOST_ELEMENTS and result.dim() <= 6
    return has_size and bool(result.double().abs().max() < _LARGEST_VALUE)


def _resized(graph: Graph, draw: random.Random) -> Graph:
    """With one axis dynamic, in every input that has it. It stays as it is if none can be."""
    first = next(iter(graph.inputs.values())).tensor.shape
    for axis in draw.sample(range(-len(first), 0), len(first)):
        # Export fixes a size of 1.
        smaller = draw.randint(2, max(first[axis] - 1, 2))
        own = {
            name: it._replace(smaller=_with_size(it.tensor.shape, axis, smaller))
            for name, it in graph.inputs.items()
            if it.tensor.dim() >= -axis and it.tensor.shape[axis] == first[axis] > smaller
        }
        with contextlib.suppress(Exception):
            (resized := replace(graph, leaves={**graph.leaves, **own})).run()
            if own:
                return resized
    return graph


def _with_size(shape: Sequence[int], axis: int, size: int) -> Shape:
    return tuple(size if at - len(shape) == axis else it for at, it in enumerate(shape))
