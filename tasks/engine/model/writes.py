"""What a program writes to, before it has been made functional."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Node

from opgap.tasks.compat.pytorch import pytree, schema_of, version_of
from opgap.tasks.graphs.operators import arguments, call_nodes, op_name
from opgap.tasks.graphs.program import input_name
from opgap.tasks.graphs.state import buffers_of, values_restored
from opgap.tasks.graphs.tensors import raw_bytes


def find_writes(program: ExportedProgram, inputs: Sequence[Any]) -> tuple[list[str], list[int]]:
    """The names of the buffers, and the positions of the inputs.

    By a run, since a view of a view is hard to follow, and a kernel may write as it likes.
    """
    signature = program.graph_signature
    is_declared = signature.buffers_to_mutate or signature.user_inputs_to_mutate
    if not (is_declared or any(map(_written_arguments, call_nodes(program.graph_module)))):
        return [], []
    module = program.module(check_guards=False)
    buffers = buffers_of(module)
    given = {at: it for at, it in enumerate(inputs) if isinstance(it, torch.Tensor)}
    watched: dict[Any, torch.Tensor] = dict([*buffers.items(), *given.items()])
    before = {key: (version_of(it), bytes(raw_bytes(it))) for key, it in watched.items()}
    with values_restored(buffers.values()), torch.no_grad(), torch.random.fork_rng(devices=[]):
        module(*inputs)
        changed = {
            key
            for key, it in watched.items()
            if before[key] != (version_of(it), bytes(raw_bytes(it)))
        }
    # A custom kernel that writes what was there already leaves no trace.
    custom = (
        name for name, it in last_writers(program).items() if not op_name(it).startswith("aten.")
    )
    named = {*custom, *signature.buffers_to_mutate.values()}
    return (
        [name for name in _used_buffers(program) if name in changed | named],
        [at for at in given if at in changed or input_name(at) in named],
    )


def last_writers(program: ExportedProgram) -> dict[str, Node]:
    """The last in-place operator on each buffer or input, or on a view of it."""
    placeholders = {node.name: node for node in program.graph.find_nodes(op="placeholder")}
    signature = program.graph_signature
    given = (it.arg.name for it in signature.input_specs if it.kind is InputKind.USER_INPUT)
    names = {name: input_name(at) for at, name in enumerate(given)}
    names.update(signature.inputs_to_buffers)
    behind = {placeholders[name]: it for name, it in names.items() if name in placeholders}
    writers: dict[str, Node] = {}
    for node in program.graph.nodes:
        writers.update((behind[it], node) for it in _written_arguments(node) if it in behind)
        returns = getattr(schema_of(node.target), "returns", ())
        if returns and returns[0].alias_info and node.all_input_nodes[0] in behind:
            behind[node] = behind[node.all_input_nodes[0]]
    return writers


def name_shared_state(
    programs: Mapping[str, ExportedProgram], written: Mapping[str, Sequence[str]]
) -> dict[str, dict[str, str]]:
    """For each method, new names for some buffers. ExecuTorch shares state by its name, so a
    tensor needs the same one everywhere, and no other tensor may have it.
    """
    by_memory: dict[int, str] = {}
    for method, program in programs.items():
        for name in written[method]:
            free = f"{method}_{name}" if name in by_memory.values() else name
            by_memory.setdefault(_memory_of(program, name), free)
    renamed: dict[str, dict[str, str]] = {}
    for method, program in programs.items():
        used, renamed[method] = _used_buffers(program), {}
        for name in program.graph_signature.buffers:
            other = f"{method}_own_{name}" if name in by_memory.values() else name
            new = by_memory.get(_memory_of(program, name), other) if name in used else other
            renamed[method].update({name: new} if new != name else {})
    return renamed


def rename_buffers(program: ExportedProgram, names: Mapping[str, str]) -> None:
    signature = program.graph_signature
    for spec in (*signature.input_specs, *signature.output_specs):
        if spec.kind in (InputKind.BUFFER, OutputKind.BUFFER_MUTATION):
            spec.target = names.get(str(spec.target), spec.target)
    for stored in (program.state_dict, program.constants):
        stored.update({new: stored.pop(old) for old, new in names.items() if old in stored})


def _memory_of(program: ExportedProgram, name: str) -> int:
    tensor: Any = program.state_dict.get(name, program.constants.get(name))
    return int(tensor.data_ptr())


def _used_buffers(program: ExportedProgram) -> list[str]:
    names = program.graph_signature.inputs_to_buffers
    placeholders = program.graph.find_nodes(op="placeholder")
    used = [names[node.name] for node in placeholders if node.name in names and node.users]
    return [*dict.fromkeys([*used, *program.graph_signature.buffers_to_mutate.values()])]


def _written_arguments(node: Node) -> list[Node]:
    parameters = getattr(schema_of(node.target), "arguments", ())
    names = [it.name for it in parameters if it.alias_info and it.alias_info.is_write]
    given = pytree.tree_leaves([arguments(node)[name] for name in names])
    return [it for it in given if isinstance(it, Node)]
