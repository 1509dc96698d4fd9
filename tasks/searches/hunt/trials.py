"""Lowers and runs a graph, in a process that may die, and says what became of it."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import torch
from torch.export import Dim, ExportedProgram

from opgap.artifacts.store.searches import PassRun
from opgap.configs.backend_target import BackendTarget
from opgap.configs.backends import target_of
from opgap.configs.errors import Unavailable
from opgap.configs.targets import FORWARD
from opgap.tasks.backends.base import Backend, load_backend
from opgap.tasks.backends.lowering import only_program
from opgap.tasks.compat.pytorch import pytree
from opgap.tasks.compat.shortcuts.switch import for_throwaway_programs
from opgap.tasks.engine.execute.plainly import left_on_cpu, run_plainly, to_edge_plainly
from opgap.tasks.engine.model.eager import run_graphs
from opgap.tasks.engine.quantize.quantize import quantize_methods
from opgap.tasks.graphs.operators import call_nodes, module_path
from opgap.tasks.graphs.samples import Call
from opgap.tasks.searches.hunt.answers import Answer, answers_of
from opgap.tasks.searches.hunt.crashes import Crash, crash_in, raised_by
from opgap.tasks.searches.hunt.graphs import Graph, Model
from opgap.tasks.searches.passes.watching import Watch, leaving_out
from opgap.tasks.workers.apart import Apart, Died

_LONGEST_TRIAL_SECONDS = 60
_QUANTIZED_ROOM_DB = 12.0
Answers = Mapping[str, Answer]


@dataclass(frozen=True)
class Trial:
    kind: Literal["right", "wrong", "crash", "invalid"]
    """An invalid graph says nothing about the backend."""
    wrong: frozenset[str] = frozenset()
    """Those of its outputs."""
    crash: Crash | None = None
    delegated: frozenset[str] = frozenset()
    """Those of its steps."""
    left_on_cpu: int = 0
    passes: Sequence[PassRun] = ()

    def fails_like(self, other: "Trial") -> bool:
        signatures = {it.crash and it.crash.signature for it in (self, other)}
        return self.kind == other.kind and len(signatures) == 1


class Trials(contextlib.ExitStack):
    def __init__(self, target: BackendTarget) -> None:
        super().__init__()
        self.target, self.count = target, 0
        # Before any fork, so that a new process does not import it again.
        load_backend(target)
        self.enter_context(for_throwaway_programs())
        self._apart = self.enter_context(Apart(_LONGEST_TRIAL_SECONDS))

    def run(self, graph: Graph, answers: Answers | None = None, **options: Any) -> Trial:
        """The options are those of `_attempt`."""
        return self._run(self.target, graph, answers, options)

    def without_backend(self, graph: Graph) -> Trial:
        """On the CPU kernels, in float."""
        return self._run(target_of("portable"), graph, None, {"dtype": self.target.casts_to})

    def is_sound(self, graph: Graph) -> bool:
        """torch's own decompositions take it, and compute what torch does."""
        answers = answers_of(graph, self.target.numerics)
        with contextlib.suppress(Died):
            return bool(answers and self._apart(partial(_survives_torch, graph.encode(), answers)))
        return False

    def start_afresh(self) -> None:
        """A kernel that writes out of bounds may have spoilt the process."""
        self._apart.end()

    def _run(
        self, target: BackendTarget, graph: Graph, answers: Answers | None, options: Any
    ) -> Trial:
        if not (answers := answers or answers_of(graph, self.target.numerics)):
            return Trial("invalid")
        self.count += 1
        try:
            trial = self._apart(partial(_attempt, target, graph.encode(), answers, **options))
        except Died as death:
            return Trial("crash", crash=crash_in(self._apart.output, Crash(str(death), str(death))))
        return replace(trial, crash=trial.crash and crash_in(self._apart.output, trial.crash))


def with_scheme(target: BackendTarget, graph: Graph) -> BackendTarget:
    return target.using(graph.scheme) if graph.scheme in target.other_quantizers else target


def export(graph: Graph, dtype: str | None = None) -> tuple[ExportedProgram, list[tuple[Any, ...]]]:
    """With the inputs of each call."""
    model, samples = Model(graph).eval(), graph.samples()
    if dtype:
        model = model.to(cast := getattr(torch, dtype))
        samples = [tuple(x.to(cast) if x.is_floating_point() else x for x in it) for it in samples]
    shapes = tuple(
        {
            at: Dim.AUTO(min=2, max=size)
            for at, size in enumerate(it.tensor.shape)
            if size != it.smaller[at]
        }
        if it.smaller
        else None
        for it in graph.inputs.values()
    )
    dynamic = (shapes,) if graph.is_dynamic else None
    return torch.export.export(model, samples[0], dynamic_shapes=dynamic), samples


@torch.no_grad()
def _attempt(
    target: BackendTarget,
    encoded: bytes,
    answers: Answers,
    dtype: str | None = None,
    watches_passes: bool = False,
    without_pass: str | None = None,
) -> Trial:
    graph = Graph.decode(encoded)
    backend = load_backend(with_scheme(target, graph), is_dynamic=graph.is_dynamic)
    try:
        program, samples = export(graph, dtype or target.casts_to)
        # Export may have fixed a size.
        if graph.is_dynamic and _missed(graph, answers, _in_torch(program, samples)):
            return Trial("invalid")
    except Exception:
        return Trial("invalid")
    watch = Watch(backend, samples[0], next(iter(answers.values())).limit_db)
    with (
        leaving_out(without_pass),
        watch.installed() if watches_passes else contextlib.nullcontext(),
    ):
        trial = _lowered_and_run(backend, graph, answers, program, samples)
    return replace(trial, passes=watch.runs)


@torch.no_grad()
def _survives_torch(encoded: bytes, answers: Answers) -> bool:
    graph = Graph.decode(encoded)
    with contextlib.suppress(Exception):
        program, samples = export(graph)
        return not _missed(graph, answers, _in_torch(program.run_decompositions(), samples))
    return False


def _lowered_and_run(
    backend: Backend,
    graph: Graph,
    answers: Answers,
    program: ExportedProgram,
    samples: list[tuple[Any, ...]],
) -> Trial:
    placed = Trial("right")
    try:
        if backend.target.is_quantized:
            program = _quantized(backend, program, samples)
            # What quantization itself loses is not for the backend to answer for.
            strict = {name: replace(it, room_db=_QUANTIZED_ROOM_DB) for name, it in answers.items()}
            lost = _missed(graph, strict, _in_torch(program, samples))
            answers = {name: it for name, it in answers.items() if name not in lost}
        edge = to_edge_plainly(backend, program)
        placed = _placed(only_program(edge))
        outputs = run_plainly(backend, edge, samples)
    except Unavailable:
        return Trial("invalid")
    except Exception as error:
        return replace(placed, kind="crash", crash=raised_by(error))
    wrong = _missed(graph, answers, outputs)
    return replace(
        placed, kind="wrong" if wrong else "right" if answers else "invalid", wrong=wrong
    )


def _quantized(
    backend: Backend, program: ExportedProgram, samples: list[tuple[Any, ...]]
) -> ExportedProgram:
    calls = [[Call(FORWARD, it) for it in samples]]
    return quantize_methods({FORWARD: program}, backend, lambda: calls, {FORWARD: samples[0]})[0][
        FORWARD
    ]


def _in_torch(program: ExportedProgram, samples: Sequence[Sequence[Any]]) -> list[Sequence[Any]]:
    module = program.module()
    calls = run_graphs({FORWARD: module}, [Call(FORWARD, it) for it in samples], module.buffers())
    return [pytree.tree_map_only(torch.Tensor, torch.clone, it) for it in calls]


def _missed(graph: Graph, answers: Answers, calls: Sequence[Sequence[Any]]) -> frozenset[str]:
    """A program returns what it has written first."""
    if any(len(it) < len(graph.outputs) for it in calls):
        return frozenset(answers)
    places = enumerate(graph.outputs, -len(graph.outputs))
    return frozenset(
        name
        for at, name in places
        if name in answers and answers[name].is_missed_by([it[at] for it in calls])
    )


def _placed(program: ExportedProgram) -> Trial:
    module = program.graph_module
    inner = (getattr(it, "original_module", None) for it in module.children())
    taken = {module_path(node) for it in inner if it for node in call_nodes(it.graph_module)}
    left = left_on_cpu(program)
    return Trial(
        "right", delegated=frozenset(taken - {*map(module_path, left)}), left_on_cpu=len(left)
    )
