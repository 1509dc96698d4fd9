"""The execute stage's work."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from opgap.artifacts.keys import content_key, file_digest
from opgap.artifacts.results import DEVICE, Built, Captured, Ran, Tap
from opgap.artifacts.store import Store
from opgap.artifacts.tensors import TensorKey, TensorWriter
from opgap.configs.errors import Unavailable
from opgap.tasks.devices.base import Call
from opgap.tasks.execute.fidelity import Fidelity
from opgap.tasks.execute.on_device import OnDevice
from opgap.tasks.execute.venue import Venue
from opgap.tasks.graphs.tensors import as_tensor, raw_bytes, to_row, write_sequence

_FEWEST_TIMINGS = 5
_TIMING_SECONDS = 1.0


@dataclass
class _Repeats:
    """The first sample's timings, and whether its outputs were the same each time."""

    sample: int
    outputs: list[bytes]
    seconds: list[float]
    count: int = 0
    differ: bool = False

    def is_enough(self, most: int) -> bool:
        # One timing of a quick model is mostly its first call's set-up.
        return self.count >= most or (self.count > 0 and sum(self.seconds) >= _TIMING_SECONDS)


def run_shipped(store: Store, venue: Venue, built: Built, samples: Sequence[int]) -> Ran:
    ran: list[int] = []
    refusal: str | None = None
    repeats: _Repeats | None = None

    def calls() -> Iterator[Call]:
        yield from map(program.call, samples)
        # The time on an emulator or another interpreter says nothing about the hardware.
        is_timed = program.device.ran_on in ("host", "device")
        # A runner repeats a call by itself.
        while (
            is_timed and repeats and not repeats.is_enough(1 if venue.folder else _FEWEST_TIMINGS)
        ):
            yield program.call(repeats.sample, is_repeat=True)

    with (
        OnDevice(store, venue, built) as program,
        store.draft() as draft,
    ):
        with TensorWriter(draft / DEVICE) as writer:
            for turn, run in enumerate(program.run(calls())):
                if run.refusal:
                    refusal = run.refusal
                    continue
                outputs = program.model_outputs(run.outputs)
                if turn < len(samples):
                    ran.append(samples[turn])
                    write_sequence(writer, "output", samples[turn], outputs)
                    repeats = repeats or _Repeats(samples[turn], _bits(outputs), [])
                elif repeats:
                    repeats.count += 1
                    repeats.differ |= _bits(outputs) != repeats.outputs
                    repeats.seconds += [run.seconds] if run.seconds is not None else []
        if repeats is None:
            raise Unavailable(str(refusal))
        device = program.device
        result = Ran(
            entry=f"outputs/{content_key(file_digest(draft / DEVICE), device.driver)}",
            ran_on=device.ran_on,
            device=device.describe(),
            driver=device.driver,
            latency_ms=round(min(repeats.seconds) * 1000, 3) if repeats.seconds else None,
            repeats_differ=repeats.differ if repeats.count else None,
            samples=tuple(ran),
            left_out=refusal,
        )
        return store.commit(draft, result)


def run_tapped(store: Store, venue: Venue, passes: Sequence[Built], shipped: Ran) -> Captured:
    """One program at a time, so that the device holds only one pass's taps."""
    samples = shipped.samples_of(venue.exported)

    def run_pass(built: Built) -> None:
        with OnDevice(store, venue, built) as program:
            for sample, run in zip(samples, program.run(map(program.call, samples)), strict=True):
                for tap, position in zip(built.taps, built.tap_positions, strict=True):
                    key = TensorKey(tap.kind, sample, tap.debug_handle, tap.output_index)
                    value = _as_tapped(tap, as_tensor(run.outputs[position]))
                    writer.write(to_row(key, value, tap.scale, tap.zero_point))
                outputs = program.model_outputs(run.outputs)
                if built is passes[0]:
                    fidelity.write(writer, sample, outputs)
                else:
                    fidelity.compare(sample, outputs)

    with store.draft() as draft:
        with (
            TensorWriter(draft / DEVICE) as writer,
            Fidelity(store, venue.target, venue.exported, shipped) as fidelity,
        ):
            for built in passes:
                run_pass(built)
        # Named by what it holds, so that a night with the same tensors stores nothing new.
        key = content_key([built.entry for built in passes], file_digest(draft / DEVICE))
        captured = Captured(
            entry=f"tensors/{key}",
            taps=tuple(tap for built in passes for tap in built.taps),
            is_faithful=fidelity.is_faithful,
            is_exact=fidelity.is_exact,
            passes=len(passes),
        )
        return store.commit(draft, captured)


def _bits(outputs: Sequence[Any]) -> list[bytes]:
    return [bytes(raw_bytes(as_tensor(output))) for output in outputs]


def _as_tapped(tap: Tap, value: torch.Tensor) -> torch.Tensor:
    """QNN folds a quantize into the operator before it, and returns that one dequantized."""
    if tap.scale is not None and value.is_floating_point():
        steps = (value.double() / tap.scale).round() + (tap.zero_point or 0)
        limits = torch.iinfo(getattr(torch, tap.dtype))
        return steps.clamp(limits.min, limits.max).to(getattr(torch, tap.dtype))
    return value.long() if tap.is_narrowed else value
