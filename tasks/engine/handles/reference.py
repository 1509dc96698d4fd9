"""The float model's tensors, which the device's are compared with."""

import contextlib
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import torch

from opgap.artifacts.facts import ModelFacts
from opgap.artifacts.files import EAGER_OUTPUTS, STATE
from opgap.artifacts.tables.rows import HandleRow
from opgap.artifacts.tables.tensors import TensorKey, TensorKind, TensorWriter
from opgap.tasks.engine.compare.choosing import usual_calls
from opgap.tasks.engine.model.state import seed_everything
from opgap.tasks.graphs.evaluation import Evaluation
from opgap.tasks.graphs.operators import is_compute, producer, yields_tensor
from opgap.tasks.graphs.program import Methods
from opgap.tasks.graphs.progress import counted
from opgap.tasks.graphs.samples import ModelData
from opgap.tasks.graphs.state import StateLog
from opgap.tasks.graphs.tags import HANDLE, INSERTED, ROLE, get_tag
from opgap.tasks.graphs.tensors import to_row


def output_keys(methods: Methods, facts: ModelFacts) -> tuple[tuple[int, int] | None, ...]:
    """The handle and output index behind each output, or None for an input."""
    return tuple(
        (get_tag(node, HANDLE), producer(node)[1])
        if node and node.op == "call_function" and yields_tensor(node) and get_tag(node, HANDLE)
        else None
        for name, program in methods.items()
        for node in (*program.outputs, *[None] * len(facts.interfaces[name].written_inputs))
    )


def record_reference(
    model: ModelData, methods: Methods, operators: Sequence[HandleRow], path: Path
) -> None:
    """The outputs and the state of every call, and the operators' tensors of the usual ones."""
    facts = model.facts
    handles = {(row.method, row.writes): row.debug_handle for row in operators if row.writes}
    with (
        TensorWriter(path) as writer,
        model.read(EAGER_OUTPUTS) as eager,
        contextlib.ExitStack() as files,
    ):
        written = facts.state or any(it.written_inputs for it in facts.interfaces.values())
        stored = files.enter_context(model.read(STATE)) if written else None
        for number in counted(facts.samples_at(None), "sample"):
            calls = usual_calls(facts, number)
            if calls:
                log = StateLog(stored.state(number) if stored else ())
                record_calls(writer, model, methods, number, calls, log)
            for call in (
                sorted(calls) if facts.has_large_outputs else range(len(facts.calls_of(number)))
            ):
                for row in eager.sequence("output", number, call):
                    writer.write(row)
            for row in stored.state(number) if stored else ():
                if handle := handles.get((row.method, row.node_id or "")):
                    writer.write(replace(row, debug_handle=handle, output_index=0))


def record_calls(
    writer: TensorWriter,
    model: ModelData,
    methods: Methods,
    number: int,
    calls: Iterable[int],
    state: StateLog,
) -> None:
    (sample,) = model.samples([number])
    seed_everything()
    for turn in sorted(calls):
        method, program = sample[turn].method, methods[sample[turn].method]
        evaluation = Evaluation(program, sample[turn].inputs, state=state.after(turn - 1))
        for node, value in evaluation.walk():
            operator, index = producer(node)
            # A view of a weight would store that weight again with every sample.
            is_wanted = (
                operator in program.varying or is_compute(operator) or node in program.outputs
            )
            is_wanted &= get_tag(operator, ROLE) != INSERTED
            if is_wanted and isinstance(value, torch.Tensor | int | float):
                kind: TensorKind = "operator" if isinstance(value, torch.Tensor) else "symbolic"
                key = TensorKey(kind, number, get_tag(operator, HANDLE), index, turn)
                writer.write(to_row(key, value, method=method))
