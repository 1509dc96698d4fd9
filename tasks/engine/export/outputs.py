"""Stores what the model returns in eager PyTorch, which every verdict rests on."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch.export import ExportedProgram

from opgap.artifacts.facts import Interface
from opgap.artifacts.files import EAGER_OUTPUTS, INPUTS
from opgap.artifacts.tables.tensors import TensorKey, TensorReader, TensorWriter
from opgap.tasks.engine.inputs.storing import DRIVEN_OUTPUTS, StoredSamples
from opgap.tasks.engine.inputs.variety import Variety
from opgap.tasks.engine.model.eager import Eager, run_sample
from opgap.tasks.graphs.progress import counted
from opgap.tasks.graphs.samples import Sample, read_sample
from opgap.tasks.graphs.tensors import read_sequence, write_sequence


@dataclass(frozen=True)
class Method:
    program: ExportedProgram
    interface: Interface
    names: list[str]
    """Of its outputs. They start with its own name, if the model has several methods."""
    compared: list[int]
    """Which leaves of its result the program computes."""
    buffers: list[str]
    """Those that it writes to."""
    attributes: list[str]
    """The Python ones that it changes."""


def store_eager_outputs(
    folder: Path, eager: Eager, made: Mapping[str, Method], samples: StoredSamples
) -> Variety:
    given = samples.summary.samples - samples.summary.resized_samples
    variety, kept = Variety(given - samples.summary.added_samples), folder / DRIVEN_OUTPUTS
    is_plain = all(it.compared == [0] and not it.interface.written_inputs for it in made.values())
    with (
        TensorReader(folder / INPUTS) as reader,
        TensorWriter(folder / EAGER_OUTPUTS) as writer,
        TensorReader(kept) if is_plain and kept.exists() else contextlib.nullcontext() as driven,
    ):
        for number, methods in enumerate(counted(samples.schedule, "the float model, sample")):
            sample, calls = read_sample(reader, number, methods), range(len(methods))
            if driven and all(TensorKey("output", number, None, 0, it) in driven for it in calls):
                results: Iterator[Any] = (
                    read_sequence(driven, "output", number, it) for it in calls
                )
            else:
                results = _outputs_of(eager, made, sample, number)
            for call, outputs in enumerate(results):
                write_sequence(writer, "output", number, outputs, call, methods[call])
                if number < given:
                    variety.add(number, sample[call], outputs, made[methods[call]].names)
    kept.unlink(missing_ok=True)
    return variety


def _outputs_of(
    eager: Eager, made: Mapping[str, Method], sample: Sample, number: int
) -> Iterator[list[Any]]:
    for (returned, inputs), call in zip(run_sample(eager, sample, number), sample, strict=True):
        own = made[call.method]
        written = (inputs[at] for at in own.interface.written_inputs)
        yield [*(returned[at][1] for at in own.compared), *written]
