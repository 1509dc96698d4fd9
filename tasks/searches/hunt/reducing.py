"""Cuts a failing graph down to what its failure needs."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from torch.fx import Node

from opgap.tasks.compat.pytorch import OpOverload, pytree
from opgap.tasks.graphs.operators import is_getitem, producer, yields_tensor
from opgap.tasks.graphs.program import Program
from opgap.tasks.searches.hunt.graphs import (
    HELD,
    WRITE,
    Graph,
    Leaf,
    Step,
    Value,
    as_input,
    layout_name,
    parameters_of,
    step_of,
)
from opgap.tasks.searches.hunt.trials import Trial, Trials, export
from opgap.tasks.searches.subsets import smallest_subset

_DTYPES = {
    "integers": (torch.int64, torch.int32),
    "bool": (torch.bool,),
    "float64": (torch.float64,),
}


class Reduction:
    def __init__(self, trials: Trials, graph: Graph, failure: Trial) -> None:
        self._trials, self.graph, self.failure = trials, graph, failure
        self.conditions: set[str] = set()
        """What it does not fail without, besides its operators."""

    def take(self, graph: Graph) -> bool:
        """If that fails alike."""
        trial = self._trials.run(graph)
        if is_alike := trial.fails_like(self.failure):
            self.graph, self.failure = graph, trial
        return is_alike

    def to_fewest_steps(self) -> None:
        whole, names = self.graph, [*self.graph.steps]

        @functools.cache
        def fails(*places: int) -> bool:
            return len(places) == len(names) or self.take(whole.only([names[it] for it in places]))

        if found := smallest_subset(range(len(names)), lambda places: fails(*places)):
            self.graph = whole.only([names[it] for it in found.items])
        for name in [*self.graph.steps]:
            if name in self.graph.steps and (shorter := _bypassing(self.graph, name)):
                self.take(shorter)

    def to_first_mistake(self) -> None:
        """A wrong index or shape can crash the operator that reads it."""
        earlier = [*self.graph.steps][:-1]
        if self.failure.crash and earlier:
            trial = self._trials.run(shorter := self.graph.only(earlier))
            if trial.kind == "wrong" or (trial.crash and not trial.crash.is_refusal):
                self.graph, self.failure = shorter, trial
                self.to_fewest_steps()

    def to_core_operators(self) -> None:
        """Many operators are taken apart into the same few, and one of those may be at fault."""
        whole, failure = self.graph, self.failure
        parts = _decomposed(whole)
        if parts and len(parts.steps) > len(whole.steps) and self.take(parts):
            self.to_fewest_steps()
            self.to_first_mistake()
            if len(self.graph.steps) == len(parts.steps):
                self.graph, self.failure = whole, failure

    def to_plainest_form(self) -> None:
        for condition, plainer in _PLAINER.items():
            self._do_without(condition, plainer(self.graph))
        for name, step in [*self.graph.steps.items()]:
            for optional in (it.name for it in parameters_of(step.op) if it.has_default_value()):
                own = self.graph.steps[name]
                others = {key: it for key, it in own.arguments.items() if key != optional}
                # Its shape may change, and then the steps after it do not run.
                with contextlib.suppress(RuntimeError, IndexError, ValueError):
                    if optional in own.arguments:
                        without = self.graph.having(name, own._replace(arguments=others))
                        self._do_without(_condition_of(optional, own.arguments[optional]), without)

    def telling_steps(self) -> list[str]:
        """Those in whose place a plain addition does not fail too."""
        steps = [name for name, it in self.graph.steps.items() if it.op != WRITE]
        alike = (
            self._trials.run(other).fails_like(self.failure)
            if (other := _with_addition(self.graph, it))
            else False
            for it in steps
        )
        return [name for name, is_any in zip(steps, alike, strict=True) if not is_any]

    def _do_without(self, condition: str, plainer: Graph | None) -> None:
        if plainer is None:
            return
        trial = self._trials.run(plainer)
        if trial.fails_like(self.failure):
            self.graph, self.failure = plainer, trial
        elif trial.kind != "invalid":
            self.conditions.add(condition)


def _condition_of(parameter: str, argument: object) -> str:
    """A dtype is one condition, whether an input has it or an argument asks for it."""
    return next((name for name, dtypes in _DTYPES.items() if argument in dtypes), parameter)


def _bypassing(graph: Graph, name: str) -> Graph | None:
    """Its readers get its own input."""
    values, (source, *_) = graph.run()[0], graph.steps[name].sources
    is_alike = (
        values[source].shape == values[name].shape and values[source].dtype == values[name].dtype
    )
    if (
        name in graph.outputs
        or source not in graph.steps
        or not is_alike
        or graph.steps[name].op == WRITE
    ):
        return None
    steps = {key: it.reading(name, source) for key, it in graph.steps.items() if key != name}
    return replace(graph, steps=steps).only(steps)


def _with_addition(graph: Graph, name: str) -> Graph | None:
    """It adds its first input to itself, or else a tensor like its result."""
    step, calls = graph.steps[name], graph.run()
    source, leaves = step.sources[0], {**graph.leaves}
    is_read = any(name in it.sources for it in graph.steps.values())
    if is_read and calls[0][source].shape != calls[0][name].shape:
        if source in graph.steps:
            return None
        leaves[source := f"{name}_like"] = as_input([it[name] for it in calls])
    addition = Step("add.Tensor", {"self": Value(source), "other": Value(source)})
    with contextlib.suppress(RuntimeError, IndexError, ValueError):
        return replace(graph, leaves=leaves).having(name, addition)
    return None


def _with_leaves(graph: Graph, leaves: dict[str, Leaf]) -> Graph | None:
    return replace(graph, leaves={**graph.leaves, **leaves}) if leaves else None


def _without_layout(layout: str, graph: Graph) -> Graph | None:
    odd = {name: it for name, it in graph.leaves.items() if layout_name(it.tensor) == layout}
    return _with_leaves(
        graph,
        {
            name: it._replace(tensor=it.tensor.clone(memory_format=torch.contiguous_format))
            for name, it in odd.items()
        },
    )


def _without_dtype(dtypes: tuple[torch.dtype, ...], graph: Graph) -> Graph | None:
    odd = {name: it for name, it in graph.leaves.items() if it.tensor.dtype in dtypes}
    return _with_leaves(
        graph, {name: it._replace(tensor=it.tensor.float()) for name, it in odd.items()}
    )


def _with_weights(graph: Graph) -> Graph | None:
    steps = (it.arguments.get(name) for it in graph.steps.values() for name in HELD)
    given = {it.name for it in steps if isinstance(it, Value) and it.name in graph.inputs}
    return _with_leaves(graph, {it: Leaf("weight", graph.leaves[it].tensor) for it in given})


def _static(graph: Graph) -> Graph | None:
    return _with_leaves(
        graph, {k: it._replace(smaller=None) for k, it in graph.leaves.items() if it.smaller}
    )


def _with_an_axis(graph: Graph) -> Graph | None:
    scalars = {name: it for name, it in graph.leaves.items() if not it.tensor.dim()}
    return _with_leaves(
        graph, {name: it._replace(tensor=it.tensor[None]) for name, it in scalars.items()}
    )


_PLAINER: dict[str, Callable[[Graph], Graph | None]] = {
    "another quantizer": lambda it: replace(it, scheme="") if it.scheme else None,
    "dynamic sizes": _static,
    "a weight as input": _with_weights,
    "channels_last": functools.partial(_without_layout, "channels_last"),
    "transposed": functools.partial(_without_layout, "transposed"),
    **{name: functools.partial(_without_dtype, it) for name, it in _DTYPES.items()},
    "no axes": _with_an_axis,
}


def _decomposed(graph: Graph) -> Graph | None:
    """None if that takes more than tensors and ATen's operators, such as a dynamic size."""
    try:
        program = Program(export(graph)[0].run_decompositions())
    except Exception:
        return None
    leaves = {it.name: leaf for it, leaf in zip(program.inputs, graph.inputs.values(), strict=True)}
    held = (pair for pair in program.constants.items() if isinstance(pair[1], torch.Tensor))
    leaves |= {it.name: Leaf("weight", value) for it, value in held}
    steps = dict(_steps_of(program))
    needed = {
        *(name for it in steps.values() for name in it.sources),
        *(it.name for it in program.outputs),
    }
    if program.state or not needed <= {*leaves, *steps}:
        return None
    # What is made of nothing, as by `full`, is as good as a weight.
    made = {name: Leaf("weight", it.call({})) for name, it in steps.items() if not it.sources}
    leaves, steps = leaves | made, {name: it for name, it in steps.items() if name not in made}
    parts = Graph(leaves, steps, tuple(it.name for it in program.outputs), graph.scheme)
    return parts.only(steps)


def _steps_of(program: Program) -> Iterator[tuple[str, Step]]:
    for node in filter(yields_tensor, program.calls):
        source = producer(node)[0]
        if isinstance(source.target, OpOverload) and source.target.namespace == "aten":
            args, kwargs = pytree.tree_map_only(
                Node, lambda it: Value(it.name), (source.args, source.kwargs)
            )
            pick = producer(node)[1] if is_getitem(node) else None
            yield node.name, step_of(source.target, args, kwargs)._replace(pick=pick)
