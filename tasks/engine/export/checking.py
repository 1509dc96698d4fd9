"""Runs the exported programs on the samples, for their state and to check them against eager."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule

from opgap.artifacts.files import EAGER_OUTPUTS, INPUTS
from opgap.artifacts.tables.tensors import TensorKey, TensorWriter
from opgap.configs.dims import size_text
from opgap.tasks.engine.model.eager import (
    Eager,
    afresh,
    agrees,
    find_diverging_module,
    named_leaves,
)
from opgap.tasks.engine.model.errors import ModelError
from opgap.tasks.graphs.program import input_name
from opgap.tasks.graphs.samples import Call, ModelData, read_sample
from opgap.tasks.graphs.saving import computed_outputs
from opgap.tasks.graphs.state import StateWriter, tie_state
from opgap.tasks.graphs.tensors import read_sequence

_CHECK_EVERY = 16


def check_against_eager(
    eager: Eager, programs: Mapping[str, ExportedProgram], data: ModelData, state_file: Path
) -> tuple[str | None, tuple[int, int]]:
    """The first module whose exported operators disagree with eager PyTorch, and at which call."""
    facts, found = data.facts, None
    modules = {name: program.module(check_guards=False) for name, program in programs.items()}
    state = tie_state(modules.values(), facts.state)
    has_writes = facts.state or any(it.written_inputs for it in facts.interfaces.values())
    numbers = [
        it
        for it in facts.samples_at(None)
        if has_writes or facts.is_usually_tapped(it) or it % _CHECK_EVERY == 0
    ]
    with data.read(EAGER_OUTPUTS) as expected, TensorWriter(state_file) as writer:
        for number, sample in zip(numbers, data.samples(numbers), strict=True):
            log = StateWriter(writer)
            with afresh(modules.values()):
                for turn, call in enumerate(sample):
                    own = facts.interfaces[call.method]
                    written = {input_name(at): call.inputs[at] for at in own.written_inputs}
                    outputs = _run(modules[call.method], programs[call.method], eager, call, number)
                    after = {**{name: state[name] for name in own.written_buffers}, **written}
                    for index, (name, value) in enumerate(after.items()):
                        log.write(
                            TensorKey("state", number, None, index, turn), call.method, name, value
                        )
                    pairs = zip(
                        read_sequence(expected, "output", number, turn),
                        (*outputs, *written.values()),
                        strict=True,
                    )
                    if not found and not all(agrees(*it, facts.precision.limit_db) for it in pairs):
                        found = number, turn
    if found is None:
        return None, (0, 0)
    with data.read(INPUTS) as inputs:
        calls = read_sample(inputs, found[0], facts.calls_of(found[0])[: found[1] + 1])
        return find_diverging_module(eager, modules, calls), found


def _run(
    module: GraphModule, program: ExportedProgram, eager: Eager, call: Call, number: int
) -> list[Any]:
    try:
        returned = named_leaves(module(*call.inputs))
    except RuntimeError as error:
        signature = eager[call.method].signature
        tensors = [it for it in call.inputs if isinstance(it, torch.Tensor)]
        size = size_text(signature.size_of(tensors, f"sample {number}"))
        raise ModelError(
            f"The model runs on sample {number}{f' ({size})' if size else ''}, but its exported"
            f" graph does not: {error}\nExport assumed something of the example that is not"
            " true of this sample. Narrow 'dims', write a multiple as 4*name, or list 'sizes'."
        ) from error
    return [returned[at][1] for at in computed_outputs(program)]
