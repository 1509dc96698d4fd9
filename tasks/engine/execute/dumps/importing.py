"""Reads a model, a plan, tensors and times from an ETRecord and an ETDump made elsewhere."""

import struct
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.fx import Node

from opgap.artifacts.keys import file_digest
from opgap.artifacts.records import Replay, TensorCapture
from opgap.artifacts.tables.rows import HandleRow, PlanRow, TimeRow
from opgap.artifacts.tables.tensors import TensorWriter
from opgap.configs.foreign_targets import ImportedDump
from opgap.configs.models import ModelConfig
from opgap.configs.sources import Source
from opgap.configs.targets import FORWARD
from opgap.tasks.compat.exir import representative_inputs_of
from opgap.tasks.compat.pytorch import pytree
from opgap.tasks.engine.execute.dumps.capture import DumpCapture
from opgap.tasks.engine.execute.dumps.etdump import DumpError, read_etdump
from opgap.tasks.engine.execute.dumps.layout import DumpLayout
from opgap.tasks.engine.execute.dumps.records import (
    as_aten,
    final_edge_program,
    original_program,
    read_etrecord,
)
from opgap.tasks.engine.execute.timing.attribution import MethodMap, attribute
from opgap.tasks.engine.execute.timing.events import read_times
from opgap.tasks.engine.execute.timing.latency import summarize, warmed_up
from opgap.tasks.engine.handles.resolution import adopt_orphans, main_handle, rows_by_origin
from opgap.tasks.engine.model.loaded import LoadedModel
from opgap.tasks.graphs.delegation.costs import bytes_of, weight_bytes
from opgap.tasks.graphs.operators import (
    ancestors,
    call_nodes,
    is_compute,
    is_quantization,
    node_ids,
    op_name,
    producer,
)
from opgap.tasks.graphs.saving import flatten_signature, input_values
from opgap.tasks.graphs.tags import HANDLE, INSERTED, ROLE, get_tag, set_tag
from opgap.tasks.graphs.tensors import write_sequence

_NO_INPUTS = "The ETRecord has no representative inputs"


def load_recorded_model(source: Source, model: ModelConfig) -> LoadedModel:
    record = read_etrecord(Path(source.location))
    program = as_aten(original_program(record))
    given = representative_inputs_of(record)
    example = program.example_inputs if given is None else given
    expected = input_values(program)
    leaves = pytree.tree_leaves(example) if example is not None else []
    warnings = []
    if not model.inputs and len(leaves) != len(expected):
        raise DumpError(f"{_NO_INPUTS} for this program. Give the device's with --inputs.")
    if not model.inputs and given is None:
        warnings.append(f"{_NO_INPUTS}, so the export's example is taken for the device's.")
    if len(leaves) != len(expected):
        leaves = [
            torch.zeros(value.shape, dtype=value.dtype)
            if isinstance(value, torch.Tensor)
            else value
            for value in expected
        ]
    flatten_signature(program)
    return LoadedModel(program, tuple(leaves), warnings=tuple(warnings))


def plan_from_record(
    etrecord: Path, operators: Sequence[HandleRow]
) -> tuple[list[PlanRow], DumpLayout]:
    record = read_etrecord(etrecord)
    layout = DumpLayout.of(record)
    ids = node_ids(final_edge_program(record).graph_module)
    _tag_with_handles(record, list(ids), operators)
    calls = [instruction for instruction in layout.instructions.values() if instruction.backend]
    homes = {handle: n for n, call in enumerate(calls) for handle in call.et_debug_handles}
    rows, weights = [], weight_bytes(final_edge_program(record))
    for node, node_id in ids.items():
        operator = producer(node)[0]
        partition = homes.get(operator.meta.get("debug_handle", 0))
        rows.append(
            PlanRow(
                node_id=node_id,
                debug_handle=get_tag(operator, HANDLE),
                op=op_name(node),
                inserted=get_tag(operator, ROLE) == INSERTED,
                is_compute=is_compute(node),
                et_debug_handle=operator.meta.get("debug_handle"),
                partition=partition,
                reason="the ETRecord does not say why" if partition is None else None,
                output_bytes=bytes_of(node),
                weight_bytes=weights[node],
                inputs=tuple(ids[source] for source in node.all_input_nodes if source in ids),
            )
        )
    return rows, layout


def _tag_with_handles(record: Any, edge_nodes: Sequence[Node], table: Sequence[HandleRow]) -> None:
    """Through each node's lineage, since a backend may have renumbered ExecuTorch's handles."""
    by_origin = rows_by_origin(table)
    originals = list(call_nodes(original_program(record).graph_module))
    origins: Mapping[str, int] = {node.name: n for n, node in enumerate(originals)}
    by_node = {node: n for n, node in enumerate(originals)}
    for node in edge_nodes:
        names = (
            source.name for source in ancestors(node) if source.graph_id == record.export_graph_id
        )
        origin = by_node.get(node, origins.get(next(names, "")))
        if origin in by_origin and not is_quantization(node):
            set_tag(node, HANDLE, main_handle(by_origin[origin]))
    adopt_orphans(edge_nodes)


def read_imported(target: ImportedDump, capture: DumpCapture, table: Path) -> TensorCapture:
    assert target.debug_buffer is not None
    executions, returned = read_etdump(target.etdump, target.debug_buffer), capture.returned
    samples = capture.model.facts.inputs.samples
    _check_dump(executions, target, samples, len(returned))
    with TensorWriter(table) as writer:
        for sample, logged in enumerate(executions[:samples]):
            capture.write(writer, sample, logged)
            pairs = zip(returned, logged.outputs[-len(returned) :], strict=True)
            outputs = (value for node, value in pairs if isinstance(node, Node))
            write_sequence(writer, "output", sample, outputs)
    return TensorCapture(method="dump", taps=capture.taps, is_faithful=True)


def read_profile(
    target: ImportedDump, plan: Sequence[PlanRow], layout: DumpLayout
) -> tuple[Replay, list[TimeRow]]:
    """The latency is that of the instructions, without the time that logging tensors takes."""
    etdump = target.etdump
    try:
        executions = warmed_up(read_times(etdump.read_bytes()))
    except (struct.error, ValueError) as error:
        raise DumpError(f"{etdump.name} is damaged or no ETDump.") from error
    if not {it.instruction for each in executions for it in each} <= layout.instructions.keys():
        raise DumpError(
            f"{etdump.name} has instructions that the ETRecord lacks. Give the two of one program."
        )
    backends = sorted({call.backend for call in layout.instructions.values() if call.backend})
    device = f"whatever wrote the ETDump, with {', '.join(backends) or 'no delegate'}"
    handles = {number: it.et_debug_handles for number, it in layout.instructions.items()}
    named = {it.name: it.et_debug_handle for it in layout.natives}
    rows = [*attribute(MethodMap(FORWARD, plan, handles, backends, named), executions)]
    if not executions:
        return Replay(ran_on="device", device=device), rows
    totals = [sum(ms for it, ms in each.items() if not it.is_inside) for each in executions]
    latency, timing = summarize(
        {FORWARD: totals}, device=device, program=file_digest(target.etrecord)
    )
    return Replay(ran_on="device", device=device, latency_ms=latency, timing=timing), rows


def _check_dump(
    executions: Sequence[Any], target: ImportedDump, samples: int, outputs: int
) -> None:
    if not executions or not executions[0].outputs:
        raise DumpError(
            f"{target.etdump.name} has no tensors. Capture it with a debug buffer, and with the"
            " event tracer's debug level set to intermediate outputs. For its times alone, leave"
            " out DEBUG_BUFFER."
        )
    if len(executions) < samples:
        raise DumpError(
            f"There are {samples} samples, but {target.etdump.name} has {len(executions)}"
            " execution(s). Give the inputs that the device ran, in their order."
        )
    if len(executions[0].outputs) < outputs:
        raise DumpError(
            f"The program has {outputs} outputs and {target.etdump.name} has"
            f" {len(executions[0].outputs)}. Give the ETRecord and the ETDump of one program."
        )
