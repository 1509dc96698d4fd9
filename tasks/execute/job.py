"""The execute stage's work."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from opgap.artifacts.keys import content_key, file_digest
from opgap.artifacts.results import (
    DEVICE,
    INPUTS,
    Built,
    Captured,
    Exported,
    Ran,
    Tap,
)
from opgap.artifacts.store import Store
from opgap.artifacts.tensors import TensorKey, TensorWriter
from opgap.configs.targets import Target
from opgap.tasks.backends.base import load_backend
from opgap.tasks.devices.base import Device
from opgap.tasks.devices.host import Host
from opgap.tasks.execute.fidelity import Fidelity
from opgap.tasks.graphs.tensors import read_inputs, to_row, write_sequence

_FEWEST_TIMINGS = 5
_TIMING_SECONDS = 1.0


def run_shipped(store: Store, target: Target, exported: Exported, built: Built) -> Ran:
    device = _device(target, built)
    seconds: list[float] = []
    # The time on an emulator or another interpreter says nothing about the hardware.
    is_timed = device.ran_on in ("host", "device")

    def samples() -> Iterator[Sequence[Any]]:
        yield from _inputs(store, target, exported)
        # One timing of a quick model is mostly its first call's set-up.
        while is_timed and len(seconds) < _FEWEST_TIMINGS and sum(seconds) < _TIMING_SECONDS:
            yield from itertools.islice(_inputs(store, target, exported), 1)

    with store.draft() as draft:
        with TensorWriter(draft / DEVICE) as writer:
            for sample, run in enumerate(
                device.run(store.path(built, built.runnable), samples(), built.is_stateful)
            ):
                seconds.append(run.seconds)
                if sample < exported.inputs.samples:
                    write_sequence(writer, "output", sample, _model_outputs(built, run.outputs))
        ran = Ran(
            entry=f"outputs/{file_digest(draft / DEVICE)}",
            ran_on=device.ran_on,
            device=device.describe(),
            latency_ms=round(min(seconds) * 1000, 3) if is_timed else None,
        )
        return store.commit(draft, ran)


def run_tapped(
    store: Store, target: Target, exported: Exported, built: Built, shipped: Ran
) -> Captured:
    device = _device(target, built)
    runs = device.run(
        store.path(built, built.runnable), _inputs(store, target, exported), built.is_stateful
    )
    with store.draft() as draft:
        with (
            TensorWriter(draft / DEVICE) as writer,
            Fidelity(store, target, exported, shipped) as fidelity,
        ):
            for sample, run in enumerate(runs):
                for tap, position in zip(built.taps, built.tap_positions, strict=True):
                    key = TensorKey("operator", sample, tap.debug_handle, tap.output_index)
                    value = _as_tapped(tap, run.outputs[position])
                    writer.write(to_row(key, value, tap.scale, tap.zero_point))
                fidelity.write(writer, sample, _model_outputs(built, run.outputs))
        # Named by what it holds, so that a night with the same tensors stores nothing new.
        entry = f"tensors/{content_key(built.entry, file_digest(draft / DEVICE))}"
        captured = Captured(
            entry=entry,
            taps=built.taps,
            is_faithful=fidelity.is_faithful,
            is_exact=fidelity.is_exact,
        )
        return store.commit(draft, captured)


def _as_tapped(tap: Tap, value: torch.Tensor) -> torch.Tensor:
    """QNN folds a quantize into the operator before it, and returns that one dequantized."""
    if tap.scale is not None and value.is_floating_point():
        steps = (value.double() / tap.scale).round() + (tap.zero_point or 0)
        limits = torch.iinfo(getattr(torch, tap.dtype))
        return steps.clamp(limits.min, limits.max).to(getattr(torch, tap.dtype))
    return value.long() if tap.is_narrowed else value


def _device(target: Target, built: Built) -> Device:
    backend = load_backend(target)
    return backend.device() if built.is_delegated else Host()


def _inputs(store: Store, target: Target, exported: Exported) -> Iterator[Sequence[Any]]:
    path, count = store.path(exported, INPUTS), exported.inputs.samples
    return read_inputs(path, exported.arguments, count, half=target.casts_to_half)


def _model_outputs(built: Built, outputs: Sequence[Any]) -> list[Any]:
    return [outputs[position] for position in built.output_positions]
