"""Follows each lowering from its ATen program to its bytes, and notes every step."""

import inspect
import itertools
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram

from opgap.configs.targets import FORWARD
from opgap.tasks.backends.base import write_program
from opgap.tasks.engine.watching.exports import Exports, Quantization, Root, undisturbed
from opgap.tasks.engine.watching.freezing import freeze
from opgap.tasks.engine.watching.journal import Journal, Trail

_TRAIL = "_opgap_trail"
# They say how to export, or what else to put into the file.
_LEFT_OUT = ("inputs", "dynamic_shapes", "constant_methods", "generate_etrecord")


@dataclass(frozen=True)
class Beginning:
    """What a lowering starts from."""

    root: Root
    program: ExportedProgram | None
    """None if its quantizer failed."""
    quantization: Quantization | None


@dataclass
class _Wrapper:
    """A backend's own entry point, while it runs."""

    function: Any
    arguments: dict[str, Any]
    methods: list[str]
    exports: int = 0
    trail: Trail | None = None


class Lowerings:
    """Each method that takes an `original` stands in for that function."""

    def __init__(
        self, exports: Exports, journal: Journal, record: Callable[[Beginning, Path], None]
    ) -> None:
        """`record` has to store the beginning as it is now. The lowering will change it."""
        self.exports, self._journal, self._record = exports, journal, record
        self._starts = itertools.count()
        self._trails: list[tuple[Trail, str]] = []
        self._wrapper: _Wrapper | None = None

    def export(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        program = self.exports.export(original, *args, **kwargs)
        if wrapper := self._wrapper:
            if (
                wrapper.exports == wrapper.methods.index(_main(wrapper.methods))
                and not wrapper.trail
            ):
                self._begin_wrapped(wrapper, program)
            wrapper.exports += 1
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
                    beginning = Beginning(root, None, Quantization(freeze(quantizer)))
                    self._note(self._start(beginning, [FORWARD]), error)
            raise

    def wrapper(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        subject, arguments = _bind(original, args, kwargs)
        by_method = subject if isinstance(subject, dict) else {FORWARD: subject}
        wrapper = self._wrapper = _Wrapper(original, arguments, [*by_method])
        if isinstance(program := by_method[_main(by_method)], ExportedProgram):
            self._begin_wrapped(wrapper, program)
        try:
            edge = original(*args, **kwargs)
        except Exception as error:
            self._note(wrapper.trail, error)
            raise
        finally:
            self._wrapper = None
        return self._arrive(edge, wrapper.trail)

    def to_edge(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        subject, arguments = _bind(original, args, kwargs)
        if wrapper := self._wrapper:
            if trail := wrapper.trail:
                function, frozen, _ = trail.calls[0]
                trail = _with_partitioners(trail, _of_method(arguments, trail.method))
                wrapper.trail = replace(trail, calls=((function, frozen, len(trail.partitioners)),))
                self._note(wrapper.trail)
            return original(*args, **kwargs)
        by_method = subject if isinstance(subject, dict) else {FORWARD: subject}
        trail = self._begin(by_method[_main(by_method)], [*by_method])
        trail = trail and _with_call(
            trail, f"executorch.exir:{_unwrapped(original).__name__}", arguments
        )
        return self._arrive(self._take(trail, original, args, kwargs), trail)

    def step(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        edge, arguments = _bind(original, args, kwargs)
        trail = self._trail_of(edge)
        trail = trail and _with_call(trail, _unwrapped(original).__name__, arguments)
        result = self._take(trail, original, args, kwargs)
        # A step may change the program that it is given, and the script may go on from both.
        self._arrive(edge, self._trails[vars(edge)[_TRAIL]][0] if trail else None)
        return self._arrive(result, trail)

    def to_executorch(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        edge, arguments = _bind(original, args, kwargs)
        before = trail = self._trail_of(edge)
        if trail:
            trail, config = _frozen(trail, arguments.get("config"), "ExecutorchBackendConfig")
            trail = replace(trail, config=config)
        lowered = self._take(trail, original, args, kwargs)
        self._arrive(edge, before)
        if trail:
            folder = self._journal.folder_of("program", len(self._journal.finished))
            if write_program(lowered, folder) > 1:
                note = "Its weights are in several .ptd files, and the runtime takes only one."
                trail = replace(trail, warnings=(*trail.warnings, note))
            self._journal.finished.append(trail)
        self._note(None)
        return lowered

    def _begin_wrapped(self, wrapper: _Wrapper, program: ExportedProgram) -> None:
        name = f"{wrapper.function.__module__}:{wrapper.function.__name__}"
        trail = self._begin(program, wrapper.methods)
        wrapper.trail = trail and _with_call(trail, name, wrapper.arguments)
        self._note(wrapper.trail)

    def _begin(self, program: ExportedProgram, methods: list[str]) -> Trail | None:
        with undisturbed():
            root = self.exports.root_of(program)
            self.exports.disown_strangers(program)
            quantization = self.exports.quantization_of(program.graph_module)
            return self._start(Beginning(root, program, quantization), methods)
        return None

    def _start(self, beginning: Beginning, methods: list[str]) -> Trail:
        number, method, noted = next(self._starts), _main(methods), beginning.quantization
        self._record(beginning, self._journal.folder_of("start", number))
        others = ", ".join(name for name in methods if name != method)
        return Trail(
            start=number,
            method=method,
            quantizer=noted.quantizer if noted else None,
            convert=noted.convert if noted else None,
            loose_passes=tuple(dict.fromkeys(beginning.root.loose_passes)),
            warnings=(f"Only the method {method} was checked, and not {others}.",) * bool(others),
        )

    def _take(self, trail: Trail | None, original: Any, args: Any, kwargs: Any) -> Any:
        self._note(trail)
        try:
            return original(*args, **kwargs)
        except Exception as error:
            self._note(trail, error)
            raise

    def _note(self, pending: Trail | None, error: Exception | None = None) -> None:
        self._journal.pending = pending
        self._journal.failure = self._journal.describe(error) if error else None
        self._journal.save()

    def _arrive(self, edge: Any, trail: Trail | None) -> Any:
        if trail:
            # A number, which goes along when the edge program is copied.
            vars(edge)[_TRAIL] = len(self._trails)
            self._trails.append((trail, _outline(edge, trail)))
            self._note(None)
        return edge

    def _trail_of(self, edge: Any) -> Trail | None:
        if _TRAIL not in vars(edge):
            return None
        trail, outline = self._trails[int(vars(edge)[_TRAIL])]
        if outline == _outline(edge, trail):
            return trail
        why = "the edge program was changed in place, and not by transform()"
        return replace(trail, no_replay=trail.no_replay or why)


def _main(methods: Collection[str]) -> str:
    return FORWARD if FORWARD in methods else next(iter(methods))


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


def _with_call(trail: Trail, function: str, arguments: dict[str, Any]) -> Trail:
    arguments, before = _of_method(arguments, trail.method), len(trail.partitioners)
    trail = _with_partitioners(trail, arguments)
    arguments.pop("partitioner", None)
    trail, frozen = _frozen(trail, arguments, f"the arguments of {function.rpartition(':')[2]}")
    return replace(
        trail, calls=(*trail.calls, (function, frozen, len(trail.partitioners) - before))
    )


def _with_partitioners(trail: Trail, arguments: dict[str, Any]) -> Trail:
    given = arguments.get("partitioner") or []
    for partitioner in given if isinstance(given, list | tuple) else [given]:
        trail, frozen = _frozen(trail, partitioner, type(partitioner).__name__)
        # A ContextPartitioner's backend is that of the one inside it.
        kinds = type(getattr(partitioner, "_inner", partitioner)).__mro__
        classes = (*trail.partitioner_classes, *(kind.__name__ for kind in kinds))
        trail = replace(
            trail, partitioners=(*trail.partitioners, frozen), partitioner_classes=classes
        )
    return trail


def _frozen(trail: Trail, value: object, what: str) -> tuple[Trail, bytes]:
    try:
        return trail, freeze(value)
    except Exception as error:
        why = f"{what} cannot be copied to another process ({error})"
        return replace(trail, no_replay=trail.no_replay or why), b""


def _outline(edge: Any, trail: Trail) -> str:
    """Without the nodes' names, which a copy changes."""
    nodes = edge.exported_program(trail.method).graph.nodes
    calls = (node for node in nodes if node.op == "call_function")
    return str([(it.target, torch.fx.map_arg((it.args, it.kwargs), lambda _: 0)) for it in calls])
