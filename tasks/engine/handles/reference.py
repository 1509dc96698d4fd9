"""The float model's tensors, which the device's are compared with."""

from pathlib import Path

import torch

from opgap.artifacts.files import EAGER_OUTPUTS
from opgap.artifacts.tables.tensors import TensorKey, TensorKind, TensorWriter
from opgap.tasks.engine.tracing.state import seed_everything
from opgap.tasks.graphs.operators import is_compute, producer, yields_tensor
from opgap.tasks.graphs.program import Evaluation, Program
from opgap.tasks.graphs.samples import ModelData
from opgap.tasks.graphs.tags import HANDLE, get_tag
from opgap.tasks.graphs.tensors import to_row


def output_keys(program: Program) -> tuple[tuple[int, int] | None, ...]:
    """The handle and output index behind each output, or None for an input that is returned."""
    return tuple(
        (get_tag(node, HANDLE), producer(node)[1])
        if node.op == "call_function" and yields_tensor(node)
        else None
        for node in program.outputs
    )


def record_reference(model: ModelData, program: Program, path: Path) -> None:
    """Of each sample's first call, at which the state is as the program has it."""
    with TensorWriter(path) as writer, model.read(EAGER_OUTPUTS) as eager:
        for sample, (call, *_) in enumerate(model.samples(model.facts.samples_at(None))):
            seed_everything()
            for node, value in Evaluation(program, call.inputs).walk():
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
