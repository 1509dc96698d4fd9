"""Runs the samples through the shipped program, and writes what comes out."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from opgap.artifacts.records import Replay
from opgap.artifacts.tables.tensors import TensorWriter
from opgap.configs.errors import Unavailable
from opgap.tasks.devices.base import Refused
from opgap.tasks.engine.running.on_device import OnDevice
from opgap.tasks.graphs.tensors import as_tensor, raw_bytes, write_sequence

_TIMINGS = 5
_TIMING_SECONDS = 1.0


def run_shipped(program: OnDevice, samples: Sequence[int], table: Path) -> Replay:
    made: dict[int, int] = {}
    first: list[list[bytes]] = []
    refusal, facts = None, program.model.facts
    with TensorWriter(table) as writer:
        for number, sample in program.samples(samples):
            try:
                for call, execution in enumerate(program.run(number, sample)):
                    outputs = program.model_outputs(sample[call], execution)
                    write_sequence(writer, "output", number, outputs, call, sample[call].method)
                    made[number] = call + 1
                    first += [_bits(outputs)] if len(made) == 1 else []
            except Refused as error:
                refusal = str(error)
    cut_short = {it: count for it, count in made.items() if count < len(facts.calls_of(it))}
    if not made or (refusal and facts.prompts):
        raise Unavailable(str(refusal))
    device = program.device
    # The time on an emulator or another interpreter says nothing about the hardware.
    is_timed = device.ran_on in ("host", "device")
    seconds, differ = _repeat(program, next(iter(made)), first) if is_timed else ({}, None)
    return Replay(
        ran_on=device.ran_on,
        device=device.describe(),
        driver=device.driver,
        latency_ms=round(sum(map(min, seconds.values())) * 1000, 3) if seconds else None,
        repeats_differ=differ,
        samples=tuple(made),
        left_out=refusal,
        cut_short=cut_short,
    )


def _repeat(
    program: OnDevice, number: int, first: list[list[bytes]]
) -> tuple[dict[str, list[float]], bool]:
    """Each method's timings, and whether outputs ever differed. A first call is mostly set-up."""
    seconds: dict[str, list[float]] = defaultdict(list)
    differ, executions = False, 1 if program.binary.is_stateful else _TIMINGS
    for _, whole in program.samples([number] * _TIMINGS):
        sample = whole[: len(first)]
        runs = program.run(number, sample, executions)
        for call, execution, bits in zip(sample, runs, first, strict=True):
            differ |= _bits(program.model_outputs(call, execution)) != bits
            if execution.seconds is not None:
                seconds[call.method].append(execution.seconds)
        if execution.is_best_of_several or sum(map(sum, seconds.values())) >= _TIMING_SECONDS:
            break
    return seconds, differ


def _bits(outputs: Sequence[Any]) -> list[bytes]:
    return [bytes(raw_bytes(as_tensor(output))) for output in outputs]
