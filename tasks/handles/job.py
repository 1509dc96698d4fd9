"""The handles stage's work."""

from pathlib import Path

import torch

from opgap.artifacts.parquet import write_rows
from opgap.artifacts.results import EAGER_OUTPUTS, HANDLES, INPUTS, REFERENCE, Exported, Handled
from opgap.artifacts.store import Store
from opgap.artifacts.tables import HandleRow
from opgap.artifacts.tensors import TensorKey, TensorKind, TensorReader, TensorWriter
from opgap.tasks.export.sources import seed_everything
from opgap.tasks.graphs.operators import is_compute, producer, yields_tensor
from opgap.tasks.graphs.program import Evaluation, Program
from opgap.tasks.graphs.saving import load_program, save_program
from opgap.tasks.graphs.sizes import read_inputs
from opgap.tasks.graphs.tags import HANDLE, get_tag
from opgap.tasks.graphs.tensors import to_row
from opgap.tasks.handles.numbering import number_operators


def resolve_handles(store: Store, entry: str, exported: Exported) -> Handled:
    program, table = number_operators(load_program(store, exported, exported))
    with store.draft() as draft:
        write_rows(draft / HANDLES, HandleRow, table)
        _record_reference(store, exported, program, draft / REFERENCE)
        save_program(program.exported, draft)
        operators = sum(row.is_compute for row in table)
        outputs = tuple(
            (get_tag(node, HANDLE), producer(node)[1])
            if node.op == "call_function" and yields_tensor(node)
            else None
            for node in program.outputs
        )
        return store.commit(draft, Handled(entry=entry, operators=operators, outputs=outputs))


def _record_reference(store: Store, exported: Exported, program: Program, path: Path) -> None:
    samples = read_inputs(
        store.path(exported, INPUTS), exported.arguments, exported.samples_at(None)
    )
    with TensorWriter(path) as writer, TensorReader(store.path(exported, EAGER_OUTPUTS)) as eager:
        for sample, inputs in enumerate(samples):
            seed_everything()
            for node, value in Evaluation(program, inputs).walk():
                operator, index = producer(node)
                # A view of a weight would store that weight again with every sample.
                is_wanted = (
                    operator in program.varying or is_compute(operator) or node in program.outputs
                )
                if is_wanted and isinstance(value, torch.Tensor | int | float):
                    kind: TensorKind = "operator" if isinstance(value, torch.Tensor) else "symbolic"
                    writer.write(
                        to_row(TensorKey(kind, sample, get_tag(operator, HANDLE), index), value)
                    )
            for row in eager.sequence("output", sample):
                writer.write(row)
