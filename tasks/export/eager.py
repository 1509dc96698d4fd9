"""Runs the model in eager PyTorch, and checks the exported program against it."""

import contextlib
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Interpreter, Node
from torch.utils import _pytree as pytree

from opgap.configs.dims import size_text
from opgap.configs.targets import DEFAULT_LIMITS_DB
from opgap.tasks.export.errors import ModelError
from opgap.tasks.export.provenance import module_path
from opgap.tasks.export.signature import Sample, Signature, path_text, with_dataclasses_registered
from opgap.tasks.export.sources import seed_everything
from opgap.tasks.export.state import state_restored
from opgap.tasks.gap.metrics import measure
from opgap.tasks.graphs.tensors import lay_out

Outputs = list[tuple[str, Any]]
"""Each leaf of what the model returns, with its name."""


def run_eager(module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Outputs:
    seed_everything()
    with state_restored(module), torch.no_grad():
        result = with_dataclasses_registered(module(*args, **kwargs))
        return [
            (path_text(path) or "output", leaf.clone() if isinstance(leaf, torch.Tensor) else leaf)
            for path, leaf in pytree.tree_flatten_with_path(result)[0]
        ]


def run_sample(
    module: torch.nn.Module, signature: Signature, sample: Sample, number: int
) -> Outputs:
    try:
        return run_eager(module, *signature.nest(sample))
    except Exception as error:
        size = size_text(signature.size_of(sample, f"sample {number}"))
        mend = (
            f"\nIts size is {size}. If the model cannot take that, change 'dims' or list 'sizes'."
        )
        raise ModelError(
            f"The model fails in plain PyTorch on sample {number}, before any export:"
            f" {type(error).__name__}: {error}{mend if size else ''}"
        ) from error


def attributes_changed_by(
    module: torch.nn.Module, signature: Signature, sample: Sample
) -> list[str]:
    """The Python state that a run leaves behind, which export freezes."""
    args, kwargs = signature.nest(sample)
    with state_restored(module) as changed, torch.no_grad():
        module(*args, **kwargs)
    return changed


def agrees(eager: Any, exported: Any) -> bool:
    return measure(eager, exported).problem(DEFAULT_LIMITS_DB["fp32"]) is None


def find_diverging_module(
    module: torch.nn.Module, program: ExportedProgram, signature: Signature, sample: Sample
) -> str:
    """The first module to return something that none of its exported operators computes."""
    returned = _module_outputs(module, signature, sample)
    computed = _operator_outputs(program, lay_out(signature.program_arguments, sample))
    for path, output in returned:
        inside = [value for owner, value in computed if f"{owner}.".startswith(f"{path}.")]
        if inside and not any(agrees(output, value) for value in inside):
            return path
    return ""


def _module_outputs(module: torch.nn.Module, signature: Signature, sample: Sample) -> Outputs:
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
