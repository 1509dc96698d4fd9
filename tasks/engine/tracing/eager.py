"""Runs the model in eager PyTorch, and checks the exported program against it."""

import contextlib
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Interpreter, Node
from torch.utils import _pytree as pytree

from opgap.configs.dims import size_text
from opgap.configs.precisions import FP32
from opgap.tasks.engine.errors import ModelError
from opgap.tasks.engine.metrics import measure
from opgap.tasks.engine.tracing.signature import (
    Signature,
    Tensors,
    path_text,
    with_dataclasses_registered,
)
from opgap.tasks.engine.tracing.state import seed_everything, state_restored
from opgap.tasks.graphs.operators import module_path
from opgap.tasks.graphs.samples import Sample
from opgap.tasks.graphs.tensors import lay_out

Outputs = list[tuple[str, Any]]
"""Each leaf of what the model returns, with its name."""


def run_calls(module: torch.nn.Module, calls: Iterable[tuple[Any, Any]]) -> list[Outputs]:
    """One after another, each with its args and kwargs. The module is then as it was before."""

    def run(args: Sequence[Any], kwargs: dict[str, Any]) -> Outputs:
        result = with_dataclasses_registered(module(*args, **kwargs))
        return [
            (path_text(path) or "output", leaf.clone() if isinstance(leaf, torch.Tensor) else leaf)
            for path, leaf in pytree.tree_flatten_with_path(result)[0]
        ]

    seed_everything()
    with state_restored(module), torch.no_grad():
        return list(itertools.starmap(run, calls))


def run_eager(module: torch.nn.Module, args: Sequence[Any], kwargs: dict[str, Any]) -> Outputs:
    return run_calls(module, [(args, kwargs)])[0]


def run_sample(
    module: torch.nn.Module, signature: Signature, sample: Sample, number: int
) -> list[Outputs]:
    try:
        return run_calls(module, (signature.nest(call.inputs) for call in sample))
    except Exception as error:
        size = size_text(signature.size_of(sample[0].inputs, f"sample {number}"))
        advice = (
            f"\nIts size is {size}. If the model cannot take that, change 'dims' or list 'sizes'."
        )
        raise ModelError(
            f"The model fails in plain PyTorch on sample {number}, before any export:"
            f" {type(error).__name__}: {error}{advice if size else ''}"
        ) from error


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
    module: torch.nn.Module, program: ExportedProgram, signature: Signature, sample: Tensors
) -> str:
    """The first module to return something that none of its exported operators computes."""
    returned = _module_outputs(module, signature, sample)
    computed = _operator_outputs(program, lay_out(signature.program_arguments, sample))
    for path, output in returned:
        inside = [value for owner, value in computed if f"{owner}.".startswith(f"{path}.")]
        if inside and not any(agrees(output, value) for value in inside):
            return path
    return ""


def _module_outputs(module: torch.nn.Module, signature: Signature, sample: Tensors) -> Outputs:
    returned: Outputs = []
    paths = {part: path for path, part in module.named_modules() if path}

    def note(part: torch.nn.Module, args: Any, output: Any) -> None:
        tensors = (leaf for leaf in pytree.tree_leaves(output) if isinstance(leaf, torch.Tensor))
        returned.extend((paths[part], tensor.clone()) for tensor in tensors)

    with contextlib.ExitStack() as hooks:
        for part in paths:
            hooks.enter_context(part.register_forward_hook(note))
        run_eager(module, *signature.nest(sample))
    return returned


def _operator_outputs(program: ExportedProgram, inputs: tuple[Any, ...]) -> Outputs:
    computed: Outputs = []

    class Recorder(Interpreter):
        def run_node(self, n: Node) -> Any:
            value = super().run_node(n)
            if n.op == "call_function" and isinstance(value, torch.Tensor):
                computed.append((module_path(n), value.clone()))
            return value

    module = program.module(check_guards=False)
    seed_everything()
    with state_restored(module), torch.no_grad():
        Recorder(module).run(*inputs)
    return computed
