"""Builds the recorded program, which has no taps and comes with an ETRecord."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from executorch.exir import schema
from executorch.exir.tensor import get_scalar_type

from opgap.artifacts.parquet import read_rows
from opgap.artifacts.placement import decomposed_nodes
from opgap.artifacts.results import (
    DUMP_LAYOUT,
    ETRECORD,
    INPUTS,
    PLAN,
    PTE,
    Built,
    Exported,
    Partitioned,
)
from opgap.artifacts.store import Store
from opgap.artifacts.tables import PlanRow
from opgap.configs.targets import Target
from opgap.tasks.backends.base import has_delegates, load_backend
from opgap.tasks.dumps.layout import DumpLayout, NativeTensor
from opgap.tasks.dumps.records import as_aten, final_edge_program
from opgap.tasks.graphs.program import Program
from opgap.tasks.graphs.saving import load_program, save_program
from opgap.tasks.graphs.sizes import read_inputs
from opgap.tasks.lower.instrument import output_positions
from opgap.tasks.partition.plan import Plan, follow

_ALIGNMENT_BYTES = 64
_WIDEST_ELEMENT_BYTES = 8


def build_recorded(
    store: Store, entry: str, target: Target, exported: Exported, partitioned: Partitioned
) -> Built:
    backend = load_backend(target, "recorded", exported.is_symbolic)
    plan = Plan(read_rows(store.path(partitioned, PLAN), PlanRow), partitioned.decomposed)
    program = Program(load_program(store, partitioned.program, exported))
    positions = output_positions(program)
    edge = backend.to_edge(program.exported, follow(backend, plan))
    is_delegated = has_delegates(edge)
    lowered = backend.to_executorch(edge)
    record = lowered.get_etrecord()
    size = _buffer_bytes(lowered.executorch_program.execution_plan[0], backend.natives)
    with store.draft() as draft:
        (draft / PTE).write_bytes(lowered.buffer)
        layout = DumpLayout.of(record, backend.natives, size)
        (draft / DUMP_LAYOUT).write_text(layout.model_dump_json())
        if target.devtools:
            path = store.path(exported, INPUTS)
            first = exported.samples_at(partitioned.fixed_size)[:1]
            (inputs,) = read_inputs(path, exported.arguments, first, target.casts_to_half)
            record.update_representative_inputs(inputs)
            record.save(draft / ETRECORD)
        if backend.natives and decomposed_nodes(plan.rows):
            _save_edge_program(record, draft)
        built = Built(
            entry=entry,
            size_bytes=len(lowered.buffer),
            is_delegated=is_delegated,
            is_stateful=bool(program.state),
            output_positions=positions,
        )
        return store.commit(draft, built)


def _save_edge_program(record: Any, folder: Path) -> None:
    save_program(as_aten(final_edge_program(record)), folder)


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
