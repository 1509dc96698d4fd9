"""Stands between a backend's own passes: to run the graph after each, or to leave one out."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from executorch.exir import pass_base
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node, map_arg
from torch.fx.passes.infra.pass_base import PassBase, PassResult

from opgap.artifacts.store.searches import PassRun
from opgap.tasks.backends.base import Backend
from opgap.tasks.backends.lowering import only_program
from opgap.tasks.compat import patches
from opgap.tasks.compat.pytorch import pytree, version_of
from opgap.tasks.graphs.evaluation import Evaluation
from opgap.tasks.graphs.gaps import measure
from opgap.tasks.graphs.operators import call_nodes, is_quantization, op_name, results_of
from opgap.tasks.graphs.program import Program
from opgap.tasks.graphs.tags import HANDLE, get_tag

_SHARED = ("executorch.exir.", "torch.", "torchao.")
_SKETCH_ELEMENTS = 256
# A pass that only moves the rounding may flip a few decisions.
_MOST_FLIPPED = 0.05
Hook = Callable[[Any, Any, Callable[[], Any]], Any]


@contextlib.contextmanager
def _around_passes(hook: Hook) -> Iterator[None]:
    """`hook` gets the pass, the graph or program that it is given, and the function to run it."""

    running: list[object] = []

    def called(original: Any, own: Any, given: Any, *others: Any) -> Any:
        # A private one only adapts another to its pass manager.
        is_shared = type(own).__module__.startswith(_SHARED) or type(own).__name__[0] == "_"
        if is_shared or any(it is own for it in running):
            return original(own, given, *others)
        running.append(own)
        try:
            return hook(own, given, lambda: original(own, given, *others))
        finally:
            running.pop()

    bases = PassBase, getattr(pass_base, "ExportedProgramPassBase", PassBase)
    with contextlib.ExitStack() as undo:
        for kind in {it for base in bases for it in _kinds_of(base) if "__call__" in vars(it)}:
            undo.enter_context(patches.RUN_PASS.around(called, on=kind))
        yield


def _kinds_of(base: Any) -> Iterator[type]:
    yield base
    for kind in base.__subclasses__():
        yield from _kinds_of(kind)


def leaving_out(name: str | None) -> contextlib.AbstractContextManager[None]:
    def skip(own: Any, given: Any, run: Callable[[], Any]) -> Any:
        if type(own).__name__ != name:
            return run()
        kind = PassResult if isinstance(given, GraphModule) else pass_base.ExportedProgramPassResult
        return kind(given, False)

    return _around_passes(skip) if name else contextlib.nullcontext()


class _Sketch(NamedTuple):
    """Enough of a node's value to know it again."""

    elements: torch.Tensor
    handle: int | None
    sources: Sequence[int]


class _State(NamedTuple):
    form: Sequence[object]
    quantizers: int
    layouts: int
    outputs: Sequence[Any] | None = None
    sketches: dict[int, _Sketch] = {}  # noqa: RUF012
    results: Sequence[int] = ()


class Watch:
    """Notes each pass that changes the graph, and what that does to the results of one call."""

    def __init__(self, backend: Backend, inputs: Sequence[Any], limit_db: float) -> None:
        self._backend, self._inputs, self._limit_db = backend, inputs, limit_db
        self._programs: list[ExportedProgram] = []
        self._border: dict[str, Callable[[], Any]] = {}
        """By name, what a partition may read."""
        self._last: _State | None = None
        self.runs: list[PassRun] = []

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        def transform(original: Any, program: ExportedProgram, *others: Any, **named: Any) -> Any:
            self._programs = [program]
            return original(program, *others, **named)

        def delegate(original: Any, edge: Any, *others: Any, **named: Any) -> Any:
            whole = Program(only_program(edge))
            values = Evaluation(whole, self._inputs).value
            self._border = {it.name: partial(values, it) for it in (*whole.inputs, *whole.calls)}
            try:
                return original(edge, *others, **named)
            finally:
                self._border = {}

        with (
            patches.TRANSFORM_PROGRAM.around(transform),
            patches.EDGE_TO_BACKEND.around(delegate),
            _around_passes(self._note),
        ):
            yield

    def _note(self, own: Any, given: Any, run: Callable[[], Any]) -> Any:
        name, before = type(own).__name__, self._state(own, given)
        try:
            result = run()
        except Exception:
            self.runs.append(PassRun(name=name, has_raised=True))
            raise
        made = getattr(result, "exported_program", None) or getattr(result, "graph_module", given)
        if (after := self._state(own, made)).form != before.form:
            # A pass may take the rounding out of the graph, and leave it to the kernels.
            is_judged = before.outputs and after.outputs and before.quantizers <= after.quantizers
            problem = (
                self._problem(before.outputs or (), after.outputs or ()) if is_judged else None
            )
            self.runs.append(
                PassRun(
                    name=name,
                    problem=problem,
                    is_cleared=bool(is_judged and not problem and before.layouts == after.layouts),
                    handles=self._first_lost(before, after) if problem else (),
                )
            )
        return result

    def _problem(self, before: Sequence[Any], after: Sequence[Any]) -> str | None:
        for right, given in zip(before, after, strict=False):
            gap = measure(right, given) if isinstance(right, torch.Tensor) else None
            is_few = gap and 0 < (gap.mismatches or 0) <= max(_MOST_FLIPPED * right.numel(), 1)
            if gap and not is_few and (problem := gap.problem(self._limit_db)):
                return problem
        return None

    def _state(self, own: Any, given: GraphModule | ExportedProgram) -> _State:
        module = given.graph_module if isinstance(given, ExportedProgram) else given
        programs = (*self._programs, *vars(own).values(), given)
        weights = {
            spec.arg.name: stored[spec.target]
            for it in programs
            if isinstance(it, ExportedProgram)
            for stored in [{**it.constants, **it.state_dict}]
            for spec in it.graph_signature.input_specs
            if spec.target in stored
        }
        places = {node: at for at, node in enumerate(module.graph.nodes)}
        form = [
            (self._form_of(node, weights), str(map_arg((node.args, node.kwargs), places.get)))
            for node in places
        ]
        if self._last and self._last.form == form:
            return self._last
        calls = [*call_nodes(module)]
        layouts = sum(not {"memory_format", "dim_order"}.isdisjoint(it.kwargs) for it in calls)
        self._last = _State(form, sum(map(is_quantization, calls)), layouts)
        # Before partitioning, any graph has to be one that the CPU could run.
        if not self._border or self._backend.target.passes_run_in_torch:
            # Some graphs have operators that only the backend can compute.
            with contextlib.suppress(Exception):
                self._last = self._evaluated(module, weights, places, self._last)
        return self._last

    def _form_of(self, node: Node, weights: dict[str, Any]) -> object:
        if node.op != "placeholder":
            return op_name(node), self._backend.clamp_on(node)
        weight = weights.get(node.name)
        return (weight.data_ptr(), version_of(weight)) if torch.is_tensor(weight) else node.name

    def _evaluated(
        self, module: GraphModule, weights: dict[str, Any], places: dict[Node, int], state: _State
    ) -> _State:
        sketches, clamp_on = dict[int, _Sketch](), self._backend.clamp_on

        may_write = not self._border

        class Interpreter(torch.fx.Interpreter):
            def run_node(self, node: Node) -> Any:
                value = super().run_node(node)
                # Before partitioning, a graph may not be functional yet.
                if may_write and node.op != "call_function" and isinstance(value, torch.Tensor):
                    value = value.clone()
                if bounds := clamp_on(node):
                    value = value.clamp(*bounds)
                first = next(iter(pytree.tree_leaves(value)), None)
                if node.op == "call_function" and isinstance(first, torch.Tensor):
                    elements = first.flatten()[:: first.numel() // _SKETCH_ELEMENTS + 1].clone()
                    sources = [places[it] for it in node.all_input_nodes]
                    sketches[places[node]] = _Sketch(elements, get_tag(node, HANDLE), sources)
                return value

        names = (it.name for it in module.graph.find_nodes(op="placeholder"))
        inputs = iter(self._inputs)
        given = [
            weights[it] if it in weights else self._border[it]() if self._border else next(inputs)
            for it in names
        ]
        with torch.random.fork_rng():
            torch.manual_seed(0)
            outputs = pytree.tree_leaves(Interpreter(module).run(*given))
        results = [places[it] for it in results_of(module.graph) if isinstance(it, Node)]
        return state._replace(outputs=outputs, sketches=sketches, results=results)

    def _first_lost(self, before: _State, after: _State) -> tuple[int, ...]:
        """The handles where the values first part, on a way to the outputs on which none is kept.

        They reach as far as the pass has merged operators.
        """

        def is_lost(place: int) -> bool:
            own = before.sketches[place].elements
            alike = (
                it.elements for it in after.sketches.values() if it.elements.shape == own.shape
            )
            return all(self._problem([own], [it]) for it in alike)

        lost, wanted = list[int](), {*before.results}
        for place in sorted(before.sketches, reverse=True):
            if place in wanted and is_lost(place):
                lost.insert(0, place)
                wanted.update(before.sketches[place].sources)
        first, *later = (*(it for at in lost if (it := before.sketches[at].handle)), None)
        kept = {it.handle for it in after.sketches.values()} - {first}
        merged = itertools.takewhile(lambda it: it not in kept, later)
        return tuple(dict.fromkeys(filter(None, (first, *merged))))
