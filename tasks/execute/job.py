"""The execute stage's work."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from opgap.artifacts.keys import content_key, file_digest
from opgap.artifacts.results import (
    DEVICE,
    EAGER_OUTPUTS,
    INPUTS,
    Built,
    Captured,
    Exported,
    Ran,
)
from opgap.artifacts.store import Store
from opgap.artifacts.tensors import TensorKey, TensorReader, TensorWriter
from opgap.configs.targets import DEFAULT_LIMITS_DB, Target
from opgap.tasks.backends.base import load_backend
from opgap.tasks.devices.base import Device
from opgap.tasks.devices.host import Host
from opgap.tasks.gap.metrics import measure
from opgap.tasks.graphs.tensors import read_inputs, read_sequence, to_row, write_sequence

_FEWEST_TIMINGS = 5
_TIMING_SECONDS = 1.0
_FAITHFUL_MARGIN_DB = 20.0
_SAME_NOISE_DB = 6.0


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
    is_faithful = True
    with store.draft() as draft:
        with (
            TensorWriter(draft / DEVICE) as writer,
            TensorReader(store.path(shipped, DEVICE)) as shipped_reader,
            TensorReader(store.path(exported, EAGER_OUTPUTS)) as eager_reader,
        ):
            for sample, run in enumerate(runs):
                for tap, position in zip(built.taps, built.tap_positions, strict=True):
                    key = TensorKey("operator", sample, tap.debug_handle, tap.output_index)
                    writer.write(to_row(key, run.outputs[position], tap.scale, tap.zero_point))
                with_taps = _model_outputs(built, run.outputs)
                without_taps = read_sequence(shipped_reader, "output", sample)
                write_sequence(writer, "output", sample, without_taps)
                write_sequence(writer, "tapped_output", sample, with_taps)
                triples = zip(
                    read_sequence(eager_reader, "output", sample),
                    without_taps,
                    with_taps,
                    strict=True,
                )
                is_faithful &= all(
                    differs_by_rounding(target.precision, *triple) for triple in triples
                )
        # Named by what it holds, so that a night with the same tensors stores nothing new.
        entry = f"tensors/{content_key(built.entry, file_digest(draft / DEVICE))}"
        return store.commit(draft, Captured(entry=entry, taps=built.taps, is_faithful=is_faithful))


def differs_by_rounding(precision: str, eager: Any, shipped: Any, tapped: Any) -> bool:
    """Whether the taps left an output as it ships, rounding aside."""
    limit_db = DEFAULT_LIMITS_DB[precision]
    change = measure(shipped, tapped)
    if change.problem(limit_db + _FAITHFUL_MARGIN_DB) is None:
        return True
    # In low precision, two orders of rounding differ by as much as each differs from float.
    noise_db = measure(eager, shipped).sqnr_db
    if precision == "fp32" or noise_db is None:
        return False
    return change.problem(max(limit_db, noise_db - _SAME_NOISE_DB)) is None


def _device(target: Target, built: Built) -> Device:
    backend = load_backend(target)
    return backend.device() if built.is_delegated else Host()


def _inputs(store: Store, target: Target, exported: Exported) -> Iterator[Sequence[Any]]:
    path, count = store.path(exported, INPUTS), exported.inputs.samples
    return read_inputs(path, exported.arguments, count, half=target.precision == "fp16")


def _model_outputs(built: Built, outputs: Sequence[Any]) -> list[Any]:
    return [outputs[position] for position in built.output_positions]
