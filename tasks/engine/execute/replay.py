"""Runs the samples through the shipped program, and writes what comes out."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from opgap.artifacts.files import EAGER_OUTPUTS
from opgap.artifacts.records import Replay
from opgap.artifacts.tables.tensors import TensorWriter
from opgap.configs.errors import Unavailable
from opgap.tasks.devices.base import Refused
from opgap.tasks.engine.execute.on_device import OnDevice
from opgap.tasks.graphs.gaps import measure
from opgap.tasks.graphs.tensors import as_tensor, raw_bytes, read_sequence, write_sequence

Outputs = list[torch.Tensor]
_REPEATS, _REPEATED_CALLS = 5, 64
_REPEAT_SECONDS = 1.0


def run_shipped(program: OnDevice, samples: Sequence[int], table: Path) -> Replay:
    made: dict[int, int] = {}
    device, facts, refusal = program.device, program.model.facts, None
    # The time on an emulator or another interpreter says nothing about the hardware.
    repeats = _Repeats(program) if device.ran_on in ("host", "device") else None
    with TensorWriter(table) as writer:
        for number, sample in program.samples(samples):
            first: list[Outputs] = []
            try:
                for call, execution in enumerate(program.run(number, sample)):
                    outputs = program.model_outputs(sample[call], execution)
                    made[number] = call + 1
                    if repeats and len(made) == 1 and call < _REPEATED_CALLS:
                        first.append(_copied(outputs))
                    else:
                        write_sequence(writer, "output", number, outputs, call, sample[call].method)
            except Refused as error:
                refusal = str(error)
            kept = repeats.worst_of(number, first) if repeats and first else ()
            for call, outputs in enumerate(kept):
                write_sequence(writer, "output", number, outputs, call, sample[call].method)
    cut_short = {it: count for it, count in made.items() if count < len(facts.calls_of(it))}
    if not made or (refusal and facts.prompts):
        raise Unavailable(str(refusal))
    seconds = repeats.seconds if repeats else {}
    return Replay(
        ran_on=device.ran_on,
        device=device.describe(),
        driver=device.driver,
        rough_ms=sum(map(min, seconds.values())) * 1000 if seconds else None,
        repeats_differ=repeats.differ if repeats else None,
        samples=tuple(made),
        left_out=refusal,
        cut_short=cut_short,
    )


class _Repeats:
    """Runs the first sample again, to see whether it gives the same."""

    def __init__(self, program: OnDevice) -> None:
        self._program, self.differ = program, False
        self.seconds: dict[str, list[float]] = defaultdict(list)

    def worst_of(self, number: int, first: Sequence[Outputs]) -> list[Outputs]:
        """For each call. A program that is right only now and then must not pass."""
        program, kept = self._program, [*first]
        wholes = program.samples([number] * _REPEATS)
        for count, (_, whole) in enumerate(wholes, 2):
            sample = whole[: len(first)]
            runs = program.run(number, sample, 1 if program.binary.is_stateful else count)
            for turn, (call, execution) in enumerate(zip(sample, runs, strict=True)):
                outputs = program.model_outputs(call, execution)
                if _bytes_of(outputs) != _bytes_of(first[turn]):
                    self.differ = True
                    kept[turn] = self._worse(number, turn, kept[turn], _copied(outputs))
                if execution.seconds is not None:
                    self.seconds[call.method].append(execution.seconds)
            if sum(map(sum, self.seconds.values())) >= _REPEAT_SECONDS:
                break
        return kept

    def _worse(self, number: int, turn: int, *both: Outputs) -> Outputs:
        with self._program.model.read(EAGER_OUTPUTS) as reader:
            eager = read_sequence(reader, "output", number, turn)
        return min(both, key=lambda own: min(it.rank_db for it in map(measure, eager, own)))


def _copied(outputs: Sequence[Any]) -> Outputs:
    return [as_tensor(output).clone() for output in outputs]


def _bytes_of(outputs: Sequence[Any]) -> list[bytes]:
    return [bytes(raw_bytes(as_tensor(output))) for output in outputs]
