"""Turns a partitioned program into NXP's IR for each delegate, and a .pte for all the rest."""

import zipfile
from collections.abc import Sequence
from pathlib import Path

import torch
from executorch.exir import EdgeProgramManager
from executorch.exir.delegate import executorch_call_delegate
from torch.export import ExportedProgram
from torch.export.graph_signature import (
    InputKind,
    InputSpec,
    OutputKind,
    OutputSpec,
    TensorArgument,
)
from torch.fx import Node

from opgap.tasks.backends.nxp.litert import CPU_PROGRAM, WIRING, IrPartition, Port, Wiring
from opgap.tasks.backends.nxp.steps import convert_to_ir
from opgap.tasks.graphs.operators import producer, results_of
from opgap.tasks.graphs.saving import flatten_signature
from opgap.tasks.graphs.tensors import dtype_name


def cut_out_delegates(edge: EdgeProgramManager, soc: str) -> tuple[Wiring, list[bytes]]:
    """In place: each delegate's inputs become outputs of the program, and its outputs inputs."""
    program = edge.exported_program()
    graph, signature = program.graph, program.graph_signature
    calls = graph.find_nodes(op="call_function", target=executorch_call_delegate)
    waves = _waves(program)
    partitions, models = [], []
    for call in calls:
        lowered, *inputs = call.args
        partition = getattr(program.graph_module, lowered.target).original_module
        model, channels_last = convert_to_ir(partition, soc)
        getitems = sorted(call.users, key=lambda user: producer(user)[1])
        names = partition.graph_signature
        output_names = [names.user_outputs[producer(user)[1]] for user in getitems]
        partitions.append(
            IrPartition(
                wave=waves[call],
                inputs=_ports(names.user_inputs, inputs, channels_last),
                outputs=_ports(output_names, getitems, channels_last),
            )
        )
        models.append(model)
        graph.output_node().args = ((*results_of(graph), *inputs),)
        signature.output_specs.extend(
            OutputSpec(OutputKind.USER_OUTPUT, TensorArgument(node.name), None) for node in inputs
        )
        for getitem in getitems:
            _make_input(program, getitem)
        graph.erase_node(call)
        graph.erase_node(lowered)
        delattr(program.graph_module, lowered.target)
    program.graph_module.recompile()
    flatten_signature(program)
    return Wiring(partitions=tuple(partitions)), models


def write_bundle(path: Path, wiring: Wiring, models: Sequence[bytes], cpu_program: bytes) -> None:
    files = {WIRING: wiring.model_dump_json().encode(), CPU_PROGRAM: cpu_program}
    files.update({f"{number}.tflite": model for number, model in enumerate(models)})
    with zipfile.ZipFile(path, "w") as bundle:
        for name, content in files.items():
            bundle.writestr(zipfile.ZipInfo(name), content)


def _waves(program: ExportedProgram) -> dict[Node, int]:
    """How many delegates have to run, one after another, before each node can."""
    waves: dict[Node, int] = {}
    for node in program.graph.nodes:
        before = (
            waves[source] + (source.target is executorch_call_delegate)
            for source in node.all_input_nodes
        )
        waves[node] = max(before, default=0)
    return waves


def _ports(names: Sequence[str], nodes: Sequence[Node], channels_last: set[str]) -> list[Port]:
    return [
        Port(
            name=name,
            shape=node.meta["val"].shape,
            dim_order=node.meta["val"].dim_order(),
            dtype=dtype_name(node.meta["val"].dtype),
            is_channels_last=name in channels_last,
        )
        for name, node in zip(names, nodes, strict=True)
    ]


def _make_input(program: ExportedProgram, node: Node) -> None:
    graph = program.graph
    with graph.inserting_after(graph.find_nodes(op="placeholder")[-1]):
        placeholder = graph.placeholder(f"from_ir_{node.name}")
    value: torch.Tensor = node.meta["val"]
    placeholder.meta["val"] = value
    node.replace_all_uses_with(placeholder)
    program.graph_signature.replace_all_uses(node.name, placeholder.name)
    program.graph_signature.input_specs.append(
        InputSpec(InputKind.USER_INPUT, TensorArgument(placeholder.name), None)
    )
    graph.erase_node(node)
