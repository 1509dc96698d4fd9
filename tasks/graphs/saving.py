"""Saves and loads ATen programs, with flat inputs and outputs."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch.export import Dim, ExportedProgram
from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind

from opgap.artifacts.files import ATEN_PROGRAM
from opgap.tasks.compat import patches
from opgap.tasks.compat.pytorch import bound_sympy, forget_derived_sizes, forget_example, pytree
from opgap.tasks.graphs.mapping import map_tensors, tensors_set_aside

_PLACES = "opgap-tensors.json"


def flatten_signature(program: ExportedProgram) -> None:
    """Drops the nesting of inputs and outputs, as the runtime does.

    A saved program that names the user's dataclasses cannot be loaded without them.
    """
    graph_signature = program.graph_signature
    inputs = [spec for spec in graph_signature.input_specs if spec.kind is InputKind.USER_INPUT]
    outputs = [spec for spec in graph_signature.output_specs if spec.kind is OutputKind.USER_OUTPUT]
    signature = program.module_call_graph[0].signature
    assert signature is not None
    signature.in_spec = pytree.tree_structure(((0,) * len(inputs), {}))
    signature.out_spec = pytree.tree_structure((0,) * len(outputs))
    signature.forward_arg_names = [spec.arg.name for spec in inputs]
    forget_example(program)


def file_of(index: int, name: str = ATEN_PROGRAM) -> str:
    """Each of a model's methods has its own, by its place among them."""
    return name.replace(".", f".{index}.") if index else name


def save_methods(
    programs: Mapping[str, ExportedProgram], folder: Path, name: str = ATEN_PROGRAM
) -> None:
    for index, program in enumerate(programs.values()):
        save_program(program, folder, file_of(index, name))


def save_program(program: ExportedProgram, folder: Path, name: str = ATEN_PROGRAM) -> None:
    flatten_signature(program)
    with tensors_set_aside(program, folder / name) as places, (folder / name).open("wb") as file:
        torch.export.save(program, file, extra_files={_PLACES: places})


@contextlib.contextmanager
def without_unread_values(programs: Iterable[ExportedProgram]) -> Iterator[None]:
    """Quantization leaves the float weights behind, which a lowering drops before all else."""
    with contextlib.ExitStack() as undoing:
        for program in programs:
            names = program.graph_signature.inputs_to_parameters
            inputs = program.graph.find_nodes(op="placeholder")
            unread = {names[it.name] for it in inputs if it.name in names and not it.users}
            hollow = {
                name: torch.nn.Parameter(torch.zeros((), dtype=it.dtype).expand(it.shape), False)
                for name, it in program.state_dict.items()
                if name in unread and type(it) is torch.nn.Parameter
            }
            undoing.enter_context(patches.changed_items(program.state_dict, hollow))
        yield


def read_program(path_of: Callable[[str], Path], name: str = ATEN_PROGRAM) -> ExportedProgram:
    extra = {_PLACES: "[]"}
    with path_of(name).open("rb") as file:
        program = torch.export.load(file, extra_files=extra)
    map_tensors(program, extra[_PLACES], path_of)
    forget_derived_sizes(program)
    return program


def export_again(
    module: torch.nn.Module, original: ExportedProgram, inputs: tuple[Any, ...]
) -> ExportedProgram:
    """Exports a changed copy of `original`, keeping its dynamic sizes."""
    return torch.export.export(module, inputs, dynamic_shapes=dynamic_shapes_of(original))


def dynamic_shapes_of(program: ExportedProgram) -> tuple[Any, ...] | None:
    shapes = tuple(_dynamic_sizes(program, value) for value in input_values(program))
    return shapes if any(shapes) else None


def input_values(program: ExportedProgram) -> list[Any]:
    """What export recorded of each input: a fake tensor, or a constant."""
    placeholders = program.graph.find_nodes(op="placeholder")
    return [
        node.meta.get("val") if not hasattr(spec.arg, "value") else spec.arg.value
        for node, spec in zip(placeholders, program.graph_signature.input_specs, strict=True)
        if spec.kind is InputKind.USER_INPUT
    ]


def output_values(program: ExportedProgram) -> list[Any]:
    """The same of each output."""
    pairs = zip(
        program.graph.output_node().args[0], program.graph_signature.output_specs, strict=True
    )
    own = (it for it, spec in pairs if spec.kind is OutputKind.USER_OUTPUT)
    return [it.meta.get("val") if isinstance(it, torch.fx.Node) else it for it in own]


def computed_outputs(program: ExportedProgram) -> list[int]:
    """Which of its outputs the program computes. The rest are constants, such as None."""
    specs = (it for it in program.graph_signature.output_specs if it.kind is OutputKind.USER_OUTPUT)
    return [at for at, spec in enumerate(specs) if not isinstance(spec.arg, ConstantArgument)]


def size_bounds(program: ExportedProgram, size: int | torch.SymInt) -> tuple[int, int | None]:
    """The least and the greatest value of a size. The greatest is None if it has no bound."""
    if not isinstance(size, torch.SymInt):
        return size, size
    bounds = bound_sympy(size.node.expr, program.range_constraints)
    return int(bounds.lower), int(bounds.upper) if bounds.upper.is_Integer else None


def varying_axes(program: ExportedProgram, value: Any) -> dict[int, tuple[int, int | None]]:
    """The bounds of each axis of `value` whose size is not fixed."""
    bounds = enumerate(size_bounds(program, size) for size in getattr(value, "shape", ()))
    return {axis: (low, high) for axis, (low, high) in bounds if low != high}


def _dynamic_sizes(program: ExportedProgram, value: Any) -> dict[int, Any] | None:
    axes = varying_axes(program, value)
    return {axis: Dim.DYNAMIC(min=low, max=high) for axis, (low, high) in axes.items()} or None
