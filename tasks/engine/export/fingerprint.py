"""Digests of everything that a stored result depends on."""

from collections.abc import Iterator, Mapping

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule

from opgap.artifacts.keys import content_key, digest
from opgap.configs.targets import FORWARD
from opgap.tasks.graphs.operators import call_nodes, module_path
from opgap.tasks.graphs.tags import SOURCE, get_tag
from opgap.tasks.graphs.tensors import raw_bytes


def graph_digest(program: ExportedProgram) -> str:
    """The operators, their arguments, shapes and layouts; not the weights or source lines."""
    lines = [str(program.graph_signature), str(program.range_constraints)]
    for module in program.graph_module.modules():
        if isinstance(module, GraphModule):
            for node in module.graph.nodes:
                value = node.meta.get("val")
                is_tensor = isinstance(value, torch.Tensor)
                kind = (value.dtype, value.shape, value.stride()) if is_tensor else None
                lines.append(f"{node.format_node()} {kind} {module_path(node)}")
    return content_key(
        lines,
        [repr(getattr(spec.arg, "value", None)) for spec in program.graph_signature.input_specs],
    )


def weights_digest(program: ExportedProgram) -> str:
    """Without their names, which are the graph's, and shift when a layer is inserted."""

    def chunks() -> Iterator[bytes | memoryview]:
        for tensor in weights(program):
            yield f"{tensor.dtype} {tuple(tensor.shape)}".encode()
            yield raw_bytes(tensor)

    return digest(chunks())


def digests(programs: Mapping[str, ExportedProgram]) -> tuple[str, str]:
    """Of the graphs, and of the weights."""
    graphs = {name: graph_digest(program) for name, program in programs.items()}
    values = [*map(weights_digest, programs.values())]
    return (
        graphs[FORWARD] if [*graphs] == [FORWARD] else content_key([*graphs.items()]),
        values[0] if len(values) == 1 else content_key(values),
    )


def weights(program: ExportedProgram) -> list[torch.Tensor]:
    """In the order in which the graph takes them."""
    stored = {**program.state_dict, **program.constants}
    values = (stored.get(str(spec.target)) for spec in program.graph_signature.input_specs)
    return [value for value in values if isinstance(value, torch.Tensor)]


def sources_digest(program: ExportedProgram) -> str:
    """The source lines that the tables quote."""
    return content_key([get_tag(node, SOURCE) for node in call_nodes(program.graph_module)])
