"""Builds the recorded program, which has no taps and comes with an ETRecord."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from executorch.exir import schema
from executorch.exir.tensor import get_scalar_type

from opgap.artifacts.files import ATEN_PROGRAM, DUMP_LAYOUT, ETRECORD, PTE
from opgap.artifacts.records import Binary
from opgap.artifacts.tables.placement import decomposed_nodes
from opgap.tasks.backends.base import Backend
from opgap.tasks.engine.execute.dumps.layout import DumpLayout
from opgap.tasks.engine.execute.dumps.records import as_aten, final_edge_program
from opgap.tasks.engine.lower.instrument import output_positions
from opgap.tasks.engine.partition.plan import Plan, follow
from opgap.tasks.graphs.encoding import NativeTensor
from opgap.tasks.graphs.operators import has_delegates
from opgap.tasks.graphs.program import Program
from opgap.tasks.graphs.saving import save_program

_ALIGNMENT_BYTES = 64
_WIDEST_ELEMENT_BYTES = 8


def build_recorded(
    backend: Backend,
    program: Program,
    plan: Plan,
    inputs: tuple[Any, ...],
    written_inputs: Sequence[int],
    folder: Path,
) -> Binary:
    """`inputs` become the record's representative ones."""
    positions = tuple(output_positions(program, written_inputs))
    edge = backend.to_edge(program.exported, follow(backend, program.exported, plan))
    is_delegated = has_delegates(edge.exported_program().graph_module)
    lowered = backend.to_executorch(edge)
    record = lowered.get_etrecord()
    size = _buffer_bytes(lowered.executorch_program.execution_plan[0], backend.natives)
    (folder / PTE).write_bytes(lowered.buffer)
    (folder / DUMP_LAYOUT).write_text(
        DumpLayout.of(record, backend.natives, size).model_dump_json()
    )
    if backend.target.devtools:
        record.update_representative_inputs(inputs)
        record.save(folder / ETRECORD)
    if backend.natives and decomposed_nodes(plan.rows):
        _save_edge_program(record, folder)
    return Binary(
        size_bytes=len(lowered.buffer),
        is_delegated=is_delegated,
        is_stateful=bool(program.state),
        output_positions=positions,
    )


def _save_edge_program(record: Any, folder: Path) -> None:
    """For the gaps inside an operator. The dump has the operators' own tensors without it."""
    try:
        save_program(as_aten(final_edge_program(record)), folder)
    except KeyError as error:
        print(f"The backend's passes have left a graph that torch cannot save, at node {error}.")
        for file in folder.glob(f"{ATEN_PROGRAM}*"):
            file.unlink()


def _buffer_bytes(plan: schema.ExecutionPlan, natives: Sequence[NativeTensor]) -> int:
    """Enough for one execution. The runtime aborts the process if the buffer is too small."""

    def logged_bytes(index: int) -> int:
        value = plan.values[index].val
        if isinstance(value, schema.TensorList):
            return sum(map(logged_bytes, value.items))
        if not isinstance(value, schema.Tensor):
            return 0
        size: int = math.prod(value.sizes) * get_scalar_type(value.scalar_type).itemsize
        return size + _ALIGNMENT_BYTES

    logged = list(plan.outputs)
    for instruction in plan.chains[0].instructions:
        call = instruction.instr_args
        if isinstance(call, schema.KernelCall):
            logged += call.args[-1:]
        elif isinstance(call, schema.DelegateCall):
            logged += call.args
    inside = (
        math.prod(native.shape) * _WIDEST_ELEMENT_BYTES + _ALIGNMENT_BYTES for native in natives
    )
    return sum(map(logged_bytes, logged)) + sum(inside) + _ALIGNMENT_BYTES
