"""A program with its backward pass, as a plain one that returns its gradients too."""

from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind

from opgap.tasks.compat.pytorch import pytree

_GRADIENTS = (OutputKind.GRADIENT_TO_PARAMETER, OutputKind.GRADIENT_TO_USER_INPUT)
_RETURNED = (OutputKind.LOSS_OUTPUT, OutputKind.USER_OUTPUT, *_GRADIENTS)


def is_joint(program: ExportedProgram) -> bool:
    return any(it.kind is OutputKind.LOSS_OUTPUT for it in program.graph_signature.output_specs)


def with_gradients_as_outputs(program: ExportedProgram) -> ExportedProgram:
    """Changes it in place."""
    names = []
    for at, spec in enumerate(program.graph_signature.output_specs):
        if spec.kind in _RETURNED:
            name = "loss" if spec.kind is OutputKind.LOSS_OUTPUT else str(at)
            names.append(f"gradients.{spec.target}" if spec.kind in _GRADIENTS else name)
            spec.kind, spec.target = OutputKind.USER_OUTPUT, None
    signature = program.module_call_graph[0].signature
    assert signature is not None
    signature.out_spec = pytree.tree_structure(dict.fromkeys(names, 0))
    return program
