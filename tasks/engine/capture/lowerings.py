"""Follows each lowering from its ATen program to its bytes, and notes every step."""

import inspect
import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram

from opgap.configs.targets import FORWARD
from opgap.tasks.backends.base import write_program
from opgap.tasks.engine.capture.exports import Exports, Quantization, Root, snapshot, undisturbed
from opgap.tasks.engine.capture.journal import Journal, RecordedSteps
from opgap.tasks.engine.capture.pickling import pickle_step
from opgap.tasks.engine.capture.training import is_joint, with_gradients_as_outputs
from opgap.tasks.graphs.operators import has_delegates

_HISTORY = "_opgap_history"
# They say how to export, or what else to put into the file.
_LEFT_OUT = ("inputs", "dynamic_shapes", "generate_etrecord")


@dataclass(frozen=True)
class Beginning:
    """What the lowering of one method starts from."""

    root: Root
    program: ExportedProgram | None
    """None if its quantizer failed."""
    quantization: Quantization | None
    constants: Mapping[str, Any] = field(default_factory=dict)
    """The program's constant methods."""


@dataclass
class _Wrapper:
    """A backend's own entry point, while it runs."""

    function: Any
    arguments: dict[str, Any]
    methods: list[str]
    programs: dict[str, ExportedProgram] = field(default_factory=dict)
    recorded: RecordedSteps | None = None


class Lowerings:
    """Each method that takes an `original` stands in for that function."""

    def __init__(
        self,
        exports: Exports,
        journal: Journal,
        record: Callable[[dict[str, Beginning], Path], None],
    ) -> None:
        """`record` has to store the beginning as it is now. The lowering will change it."""
        self.exports, self._journal, self._record = exports, journal, record
        self._starts = itertools.count()
        self._histories: list[tuple[RecordedSteps, str]] = []
        self._wrapper: _Wrapper | None = None

    def export(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        program = self.exports.export(original, *args, **kwargs)
        if (wrapper := self._wrapper) and len(wrapper.programs) < len(wrapper.methods):
            method = wrapper.methods[len(wrapper.programs)]
            # The wrapper's passes may change it before the last method has been exported.
            wrapper.programs[method] = (
                program if method == wrapper.methods[-1] else snapshot(program)
            )
            if method == wrapper.methods[-1]:
                self._begin_wrapped(wrapper)
        return program

    def prepare(
        self, original: Any, /, model: Any, quantizer: Any, *args: Any, **kwargs: Any
    ) -> Any:
        root = self.exports.root_behind(model)
        try:
            return self.exports.prepare(original, model, quantizer, *args, **kwargs)
        except Exception as error:
            with undisturbed():
                if root and "qat" not in original.__name__:
                    beginning = Beginning(root, None, Quantization(pickle_step(quantizer)))
                    self._save_pending(self._start({FORWARD: beginning}), error)
            raise

    def wrapper(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        subject, arguments = _bind(original, args, kwargs)
        by_method = subject if isinstance(subject, dict) else {FORWARD: subject}
        wrapper = self._wrapper = _Wrapper(original, arguments, [*by_method])
        if all(isinstance(program, ExportedProgram) for program in by_method.values()):
            wrapper.programs.update(by_method)
            self._begin_wrapped(wrapper)
        try:
            edge = original(*args, **kwargs)
        except Exception as error:
            self._save_pending(wrapper.recorded, error)
            raise
        finally:
            self._wrapper = None
        return self._remember_steps(edge, wrapper.recorded)

    def to_edge(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        subject, arguments = _bind(original, args, kwargs)
        if wrapper := self._wrapper:
            if wrapper.recorded:
                wrapper.recorded = _for_each_method(
                    wrapper.recorded, partial(_with_inner_partitioners, arguments)
                )
                self._save_pending(wrapper.recorded)
            return original(*args, **kwargs)
        by_method = subject if isinstance(subject, dict) else {FORWARD: subject}
        recorded = self._begin(by_method, arguments)
        name = f"executorch.exir:{_unwrapped(original).__name__}"
        recorded = recorded and _with_call(recorded, name, arguments)
        return self._remember_steps(self._run(recorded, original, args, kwargs), recorded)

    def step(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        edge, arguments = _bind(original, args, kwargs)
        recorded = self._steps_behind(edge)
        recorded = recorded and _with_call(recorded, _unwrapped(original).__name__, arguments)
        result = self._run(recorded, original, args, kwargs)
        # A step may change the program that it is given, and the script may go on from both.
        if recorded:
            before, outline = self._histories[vars(edge)[_HISTORY]]
            is_shared = outline != _outline(edge, recorded) == _outline(result, recorded)
            self._remember_steps(edge, recorded if is_shared else before)
        return self._remember_steps(result, recorded)

    def to_executorch(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        edge, arguments = _bind(original, args, kwargs)
        before = recorded = self._steps_behind(edge)
        if recorded:
            recorded, config = _freeze(recorded, arguments.get("config"), "ExecutorchBackendConfig")
            recorded = _for_each_method(recorded, lambda it: replace(it, config=config))
        lowered = self._run(recorded, original, args, kwargs)
        self._remember_steps(edge, before)
        if recorded:
            folder = self._journal.folder_of("program", len(self._journal.finished))
            write_program(lowered, folder)
            self._journal.finished.append(recorded)
        else:
            self._journal.unfollowed += 1
        self._save_pending(None)
        return lowered

    def _begin_wrapped(self, wrapper: _Wrapper) -> None:
        name = f"{wrapper.function.__module__}:{wrapper.function.__name__}"
        recorded = self._begin(wrapper.programs, wrapper.arguments)
        wrapper.recorded = recorded and _with_call(recorded, name, wrapper.arguments)
        self._save_pending(wrapper.recorded)

    def _begin(
        self, programs: Mapping[str, ExportedProgram], arguments: Mapping[str, Any]
    ) -> RecordedSteps | None:
        with undisturbed():
            constants = arguments.get("constant_methods") or {}
            beginnings, no_replay = {}, None
            for method, given in programs.items():
                program = given
                if is_joint(given):
                    program = with_gradients_as_outputs(snapshot(given))
                    self.exports.new_root(program, None)
                root = self.exports.root_of(program)
                if has_delegates(program.graph_module):
                    program, no_replay = root.program, "a module was delegated whole"
                self.exports.untag_foreign_nodes(program)
                quantization = self.exports.quantization_of(program.graph_module)
                beginnings[method] = Beginning(root, program, quantization, constants)
            return replace(self._start(beginnings), no_replay=no_replay)
        return None

    def _start(self, beginnings: dict[str, Beginning]) -> RecordedSteps:
        number = next(self._starts)
        self._record(beginnings, self._journal.folder_of("start", number))
        first, *others = (
            RecordedSteps(
                start=number,
                method=method,
                quantizer=it.quantization.quantizer if it.quantization else None,
                convert=it.quantization.convert if it.quantization else None,
                loose_passes=tuple(dict.fromkeys(it.root.loose_passes)),
            )
            for method, it in beginnings.items()
        )
        return replace(first, others=tuple(others))

    def _run(self, recorded: RecordedSteps | None, original: Any, args: Any, kwargs: Any) -> Any:
        self._save_pending(recorded)
        try:
            return original(*args, **kwargs)
        except Exception as error:
            self._save_pending(recorded, error)
            raise

    def _save_pending(self, pending: RecordedSteps | None, error: Exception | None = None) -> None:
        self._journal.pending = pending
        self._journal.failure = self._journal.describe(error) if error else None
        self._journal.save()

    def _remember_steps(self, edge: Any, recorded: RecordedSteps | None) -> Any:
        if recorded:
            # A number, which goes along when the edge program is copied.
            vars(edge)[_HISTORY] = len(self._histories)
            self._histories.append((recorded, _outline(edge, recorded)))
            self._save_pending(None)
        return edge

    def _steps_behind(self, edge: Any) -> RecordedSteps | None:
        if _HISTORY not in vars(edge):
            return None
        recorded, outline = self._histories[int(vars(edge)[_HISTORY])]
        if outline == _outline(edge, recorded):
            return recorded
        why = "the edge program was changed in place, and not by transform()"
        return replace(recorded, no_replay=recorded.no_replay or why)


def _for_each_method(
    recorded: RecordedSteps, change: Callable[[RecordedSteps], RecordedSteps]
) -> RecordedSteps:
    first, *others = map(change, recorded.methods)
    no_replay = next(filter(None, (it.no_replay for it in (first, *others))), None)
    return replace(first, others=tuple(others), no_replay=no_replay)


def _unwrapped(function: Any) -> Any:
    """ExecuTorch's logging decorator hides a function's name and parameters."""
    return inspect.getclosurevars(function).nonlocals.get("func", function)


def _bind(function: Any, args: Any, kwargs: Any) -> tuple[Any, dict[str, Any]]:
    """The first argument, and the others by name."""
    arguments = dict(inspect.signature(_unwrapped(function)).bind(*args, **kwargs).arguments)
    return arguments.pop(next(iter(arguments))), arguments


def _of_method(arguments: dict[str, Any], method: str) -> dict[str, Any]:
    def pick(name: str, value: Any) -> Any:
        is_by_method = name in ("partitioner", "passes", "transform_passes")
        if isinstance(value, dict) and (is_by_method or method in value):
            return value.get(method, [])
        return value

    return {name: None if name in _LEFT_OUT else pick(name, it) for name, it in arguments.items()}


def _with_call(recorded: RecordedSteps, function: str, given: dict[str, Any]) -> RecordedSteps:
    def one(recorded: RecordedSteps) -> RecordedSteps:
        arguments, before = _of_method(given, recorded.method), len(recorded.partitioners)
        recorded = _with_partitioners(recorded, arguments)
        arguments.pop("partitioner", None)
        recorded, frozen = _freeze(
            recorded, arguments, f"the arguments of {function.rpartition(':')[2]}"
        )
        call = function, frozen, len(recorded.partitioners) - before
        return replace(recorded, calls=(*recorded.calls, call))

    return _for_each_method(recorded, one)


def _with_inner_partitioners(arguments: dict[str, Any], recorded: RecordedSteps) -> RecordedSteps:
    """A wrapper makes its own, and hands them to ExecuTorch's entry point."""
    function, frozen, _ = recorded.calls[0]
    recorded = _with_partitioners(recorded, _of_method(arguments, recorded.method))
    return replace(recorded, calls=((function, frozen, len(recorded.partitioners)),))


def _with_partitioners(recorded: RecordedSteps, arguments: dict[str, Any]) -> RecordedSteps:
    given = arguments.get("partitioner") or []
    for partitioner in given if isinstance(given, list | tuple) else [given]:
        recorded, frozen = _freeze(recorded, partitioner, type(partitioner).__name__)
        # A ContextPartitioner's backend is that of the one inside it.
        kinds = type(getattr(partitioner, "_inner", partitioner)).__mro__
        classes = (*recorded.partitioner_classes, *(kind.__name__ for kind in kinds))
        recorded = replace(
            recorded, partitioners=(*recorded.partitioners, frozen), partitioner_classes=classes
        )
    return recorded


def _freeze(recorded: RecordedSteps, value: object, what: str) -> tuple[RecordedSteps, bytes]:
    try:
        return recorded, pickle_step(value)
    except Exception as error:
        why = f"{what} cannot be copied to another process ({error})"
        return replace(recorded, no_replay=recorded.no_replay or why), b""


def _outline(edge: Any, recorded: RecordedSteps) -> str:
    """Without the nodes' names, which a copy changes."""
    nodes = (
        node for it in recorded.methods for node in edge.exported_program(it.method).graph.nodes
    )
    calls = (node for node in nodes if node.op == "call_function")
    return str([(it.target, torch.fx.map_arg((it.args, it.kwargs), lambda _: 0)) for it in calls])
