"""Reads the programs in an ETRecord."""

from pathlib import Path
from typing import Any

from executorch.devtools.etrecord import parse_etrecord
from torch.export import ExportedProgram
from torch.fx import GraphModule

from opgap.configs.targets import FORWARD
from opgap.tasks.compat.pytorch import aten_operator, verify_as_aten
from opgap.tasks.engine.execute.dumps.etdump import DumpError
from opgap.tasks.graphs.operators import call_nodes, is_edge

_AFTER_PASSES = f"edge_after_transform/{FORWARD}"


def read_etrecord(path: Path) -> Any:
    try:
        return parse_etrecord(str(path))
    except Exception as error:
        raise DumpError(
            f"This ExecuTorch cannot read {path.name}; the log says why. Import it with the"
            " version that wrote it."
        ) from error


def original_program(record: Any) -> ExportedProgram:
    """The one that is nearest to the model."""
    return record.exported_program or _first_edge_program(record)


def _first_edge_program(record: Any) -> ExportedProgram:
    edge = record.edge_dialect_program
    if isinstance(edge, dict) and FORWARD not in edge:
        raise DumpError(
            f"opgap reads the method '{FORWARD}', and the ETRecord has {', '.join(edge)}."
        )
    program: ExportedProgram = edge[FORWARD] if isinstance(edge, dict) else edge
    return program


def final_edge_program(record: Any) -> ExportedProgram:
    """The one that was partitioned. After a backend's passes, only its handles match the dump's."""
    return (record.graph_map or {}).get(_AFTER_PASSES) or _first_edge_program(record)


def as_aten(program: ExportedProgram) -> ExportedProgram:
    """In place. With ATen's operators in place of the edge dialect's, torch can save it."""
    for node in call_nodes(program.graph_module):
        if is_edge(node):
            node.target = aten_operator(node.target)
    for module in program.graph_module.modules():
        if isinstance(module, GraphModule):
            module.recompile()
    verify_as_aten(program)
    return program
