"""Runs the model in eager PyTorch, and checks the exported program against it."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import GraphModule, Interpreter, Node

from opgap.configs.dims import size_text
from opgap.configs.precisions import FP32
from opgap.tasks.compat.pytorch import pytree
from opgap.tasks.engine.model.errors import ModelError
from opgap.tasks.engine.model.signature import (
    Signature,
    Tensors,
    path_text,
    with_dataclasses_registered,
)
from opgap.tasks.engine.model.state import seed_everything, state_restored
from opgap.tasks.graphs.gaps import measure
from opgap.tasks.graphs.layouts import lay_out
from opgap.tasks.graphs.operators import module_path
from opgap.tasks.graphs.samples import Call, Sample
from opgap.tasks.graphs.state import values_restored

Outputs = list[tuple[str, Any]]
"""Each leaf of what the model returns, with its name."""


@dataclass(frozen=True)
class EagerMethod:
    module: torch.nn.Module
    signature: Signature


Eager = Mapping[str, EagerMethod]


@contextlib.contextmanager
def afresh(modules: Iterable[torch.nn.Module]) -> Iterator[None]:
    """Afterwards the modules are as they were before."""
    seed_everything()
    with contextlib.ExitStack() as undo, torch.no_grad():
        for module in modules:
            undo.enter_context(state_restored(module))
        yield


def named_leaves(result: Any) -> Outputs:
    return [
        (path_text(path) or "output", leaf.clone() if isinstance(leaf, torch.Tensor) else leaf)
        for path, leaf in _with_paths(with_dataclasses_registered(result))
    ]


def _with_paths(tree: Any, start: tuple[Any, ...] = ()) -> Iterator[tuple[Any, Any]]:
    """Also through a class that is registered with no keys, as transformers' outputs were."""

    def lacks_keys(value: Any) -> bool:
        known = pytree.SUPPORTED_NODES.get(type(value))
        return bool(known and not known.flatten_with_keys_fn)

    for path, leaf in pytree.tree_flatten_with_path(tree, is_leaf=lacks_keys)[0]:
        if lacks_keys(leaf):
            parts = pytree.SUPPORTED_NODES[type(leaf)].flatten_fn(leaf)[0]
            is_named = isinstance(leaf, Mapping) and len(leaf) == len(parts)
            named = dict(zip(leaf, parts, strict=True)) if is_named else parts
            yield from _with_paths(named, (*start, *path))
        else:
            yield (*start, *path), leaf


def run_eager(module: torch.nn.Module, args: Sequence[Any], kwargs: dict[str, Any]) -> Outputs:
    with afresh([module]):
        return named_leaves(module(*args, **kwargs))


def run_sample(methods: Eager, sample: Sample, number: int) -> Iterator[tuple[Outputs, list[Any]]]:
    """For each call, what it returns, and its flat inputs as it leaves them."""
    with afresh(method.module for method in methods.values()):
        for turn, call in enumerate(sample):
            signature = methods[call.method].signature
            given = signature.nest(call.inputs)
            try:
                result = methods[call.method].module(*given[0], **given[1])
            except Exception as error:
                size = size_text(signature.size_of(call.inputs, f"sample {number}"))
                remedy = "If the model cannot take that, change 'dims' or list 'sizes'."
                advice = f"\nIts size is {size}. {remedy}" if size else ""
                if turn and len(methods) == 1:
                    advice = f"\nIt has state, and fails after {turn} call(s). Set 'calls: {turn}'."
                raise ModelError(
                    f"The model fails in plain PyTorch on sample {number}"
                    f"{f', in call {turn} ({call.method})' * (len(sample) > 1)}, before any export:"
                    f" {type(error).__name__}: {error}{advice}"
                ) from error
            yield named_leaves(result), pytree.tree_leaves(given)


def run_graphs(
    modules: Mapping[str, Callable[..., Any]],
    sample: Iterable[Call],
    state: Iterable[torch.Tensor] | None = None,
) -> Iterator[Any]:
    """What each call returns. With `state`, only that is put back, and no observer's buffers."""
    parts = [it for it in modules.values() if isinstance(it, torch.nn.Module)]
    with afresh(parts) if state is None else torch.no_grad(), values_restored(state or ()):
        for method, inputs in sample:
            yield modules[method](*inputs)


def attributes_changed_by(
    module: torch.nn.Module, signature: Signature, sample: Tensors
) -> list[str]:
    """The Python state that a run leaves behind, which export freezes."""
    args, kwargs = signature.nest(sample)
    with state_restored(module) as changed, torch.no_grad():
        module(*args, **kwargs)
    return changed


def agrees(eager: Any, exported: Any, limit_db: float = FP32.limit_db) -> bool:
    return measure(eager, exported).problem(limit_db) is None


def find_diverging_module(
    methods: Eager, exported: Mapping[str, GraphModule], calls: Sample
) -> str:
    """The first module to return, in the last call, what its exported operators do not."""
    returned = _module_outputs(methods, calls)
    computed = _operator_outputs(methods, exported, calls)

    def is_among(tensor: torch.Tensor, values: Outputs) -> bool:
        return any(agrees(tensor, value) for _, value in values)

    for path, given, outputs in returned:
        inside = [it for it in computed if f"{it[0]}.".startswith(f"{path}.")]
        is_wrong = inside and not all(is_among(it, inside) for it in outputs)
        # One that is handed something wrong is not where it began.
        if is_wrong and all(is_among(it, computed) for it in given):
            return path
    return ""


def _module_outputs(methods: Eager, calls: Sample) -> list[tuple[str, Tensors, Tensors]]:
    """Each module's path, inputs and outputs, in the order in which they return."""
    returned: list[tuple[str, Tensors, Tensors]] = []
    waiting: list[Tensors] = []
    module = methods[calls[-1].method].module
    paths = {part: path for path, part in module.named_modules() if path}

    def copies(values: Any) -> Tensors:
        return [it.clone() for it in pytree.tree_leaves(values) if isinstance(it, torch.Tensor)]

    def note(part: torch.nn.Module, args: Any, output: Any) -> None:
        returned.append((paths[part], waiting.pop(), copies(output)))

    with contextlib.ExitStack() as hooks:
        for part in paths:
            before = part.register_forward_pre_hook(lambda _, args: waiting.append(copies(args)))
            hooks.enter_context(before)
            hooks.enter_context(part.register_forward_hook(note))
        for turn, _ in enumerate(run_sample(methods, calls, 0), 1):
            if turn < len(calls):
                returned.clear()
    return returned


def _operator_outputs(
    methods: Eager, exported: Mapping[str, GraphModule], calls: Sample
) -> Outputs:
    computed: Outputs = []

    class Recorder(Interpreter):
        def run_node(self, n: Node) -> Any:
            value = super().run_node(n)
            if isinstance(value, torch.Tensor):
                computed.append((module_path(n) if n.op == "call_function" else "", value.clone()))
            return value

    with afresh(exported.values()):
        for call in calls:
            computed.clear()
            inputs = lay_out(methods[call.method].signature.program_arguments, call.inputs)
            Recorder(exported[call.method]).run(*inputs)
    return computed
