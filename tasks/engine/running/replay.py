"""Runs the samples through a program, and writes what comes out."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from opgap.artifacts.records import Replay, Tap, TensorCapture
from opgap.artifacts.tables.tensors import TensorKey, TensorWriter
from opgap.configs.errors import Unavailable
from opgap.tasks.devices.base import Refused
from opgap.tasks.engine.running.fidelity import Fidelity
from opgap.tasks.engine.running.on_device import OnDevice
from opgap.tasks.graphs.tensors import as_tensor, raw_bytes, to_row, write_sequence

_TIMINGS = 5
_TIMING_SECONDS = 1.0


def run_shipped(program: OnDevice, samples: Sequence[int], table: Path) -> Replay:
    ran: list[int] = []
    first: list[list[bytes]] = []
    refusal = None
    with TensorWriter(table) as writer:
        for number, sample in program.samples(samples):
            try:
                for call, execution in enumerate(program.run(number, sample)):
                    outputs = program.model_outputs(execution)
                    write_sequence(writer, "output", number, outputs, call)
                    first += [] if ran else [_bits(outputs)]
                ran.append(number)
            except Refused as error:
                refusal = str(error)
    if not ran:
        raise Unavailable(str(refusal))
    device = program.device
    # The time on an emulator or another interpreter says nothing about the hardware.
    is_timed = device.ran_on in ("host", "device")
    seconds, differ = _repeat(program, ran[0], first) if is_timed else ([], None)
    return Replay(
        ran_on=device.ran_on,
        device=device.describe(),
        driver=device.driver,
        latency_ms=round(min(seconds) * 1000, 3) if seconds else None,
        repeats_differ=differ,
        samples=tuple(ran),
        left_out=refusal,
    )


def _repeat(program: OnDevice, number: int, first: list[list[bytes]]) -> tuple[list[float], bool]:
    """Its timings, and whether its outputs ever differed. A first call's is mostly set-up."""
    seconds: list[float] = []
    differ = False
    # A device that starts a process for each call repeats the call by itself.
    rounds = _TIMINGS if program.device.keeps_state else 1
    executions = 1 if program.binary.is_stateful else _TIMINGS // rounds
    for _, sample in program.samples([number] * rounds):
        for execution, bits in zip(program.run(number, sample, executions), first, strict=True):
            differ |= _bits(program.model_outputs(execution)) != bits
            seconds += [] if execution.seconds is None else [execution.seconds]
        if sum(seconds) >= _TIMING_SECONDS:
            break
    return seconds, differ


def run_tapped(
    passes: Sequence[Callable[[], OnDevice]],
    samples: Sequence[int],
    fidelity: Fidelity,
    table: Path,
) -> TensorCapture:
    """One program at a time, so that the device holds only one pass's taps."""

    def run_pass(program: OnDevice, is_first: bool) -> tuple[Tap, ...]:
        binary = program.binary
        for number, sample in program.samples(samples):
            for call, execution in enumerate(program.run(number, sample)):
                for tap, position in zip(binary.taps, binary.tap_positions, strict=True):
                    key = TensorKey(tap.kind, number, tap.debug_handle, tap.output_index, call)
                    value = _as_tapped(tap, as_tensor(execution.outputs[position]))
                    writer.write(to_row(key, value, tap.scale, tap.zero_point))
                outputs = program.model_outputs(execution)
                fidelity.compare(number, call, outputs, writer if is_first else None)
        program.close()
        return binary.taps

    with TensorWriter(table) as writer:
        taps = [tap for load in passes for tap in run_pass(load(), load is passes[0])]
    return TensorCapture(
        taps=tuple(taps),
        is_faithful=fidelity.is_faithful,
        is_exact=fidelity.is_exact,
        passes=len(passes),
    )


def _bits(outputs: Sequence[Any]) -> list[bytes]:
    return [bytes(raw_bytes(as_tensor(output))) for output in outputs]


def _as_tapped(tap: Tap, value: torch.Tensor) -> torch.Tensor:
    """A backend may fold a quantize into the operator before it, and return that dequantized."""
    if tap.scale is not None and value.is_floating_point():
        steps = (value.double() / tap.scale).round() + (tap.zero_point or 0)
        limits = torch.iinfo(getattr(torch, tap.dtype))
        return steps.clamp(limits.min, limits.max).to(getattr(torch, tap.dtype))
    return value.long() if tap.is_narrowed else value
