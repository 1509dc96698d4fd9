"""Runs the samples through the tapped programs, and stores the tensors of the chosen calls."""

from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from opgap.artifacts.files import REFERENCE
from opgap.artifacts.records import Binary, Tap, TensorCapture
from opgap.artifacts.tables.tensors import TensorKey, TensorWriter
from opgap.tasks.devices.base import Execution
from opgap.tasks.engine.comparing.choosing import calls_to_tap
from opgap.tasks.engine.comparing.verdict import Judgement
from opgap.tasks.engine.metrics import measure
from opgap.tasks.engine.running.fidelity import Fidelity
from opgap.tasks.engine.running.on_device import OnDevice
from opgap.tasks.graphs.samples import Call
from opgap.tasks.graphs.state import StateLog, StateWriter
from opgap.tasks.graphs.tensors import as_tensor, to_row


def run_tapped(
    passes: Sequence[Callable[[], OnDevice]], verdict: Judgement, fidelity: Fidelity, table: Path
) -> TensorCapture:
    """One program at a time, so that the device holds only one pass's taps."""
    chosen, taps = calls_to_tap(verdict), list[Tap]()
    with TensorWriter(table) as writer:
        for load in passes:
            with load() as program:
                for number, sample in program.samples([*verdict.calls]):
                    # The first pass has the state, and may find that it goes wrong at another call.
                    watch = _StateWatch(program, writer, verdict, number)
                    sample = sample[: len(verdict.calls[number])]
                    for turn, execution in enumerate(program.run(number, sample)):
                        call = sample[turn]
                        if watch.first_goes_wrong(turn, call, execution):
                            chosen[number].add(turn)
                        if turn in chosen[number]:
                            _write_taps(writer, program.binary, number, turn, call, execution)
                        outputs = program.model_outputs(call, execution)
                        fidelity.compare(
                            number, turn, outputs, writer if load is passes[0] else None
                        )
                taps += program.binary.taps
    return TensorCapture(
        taps=tuple(taps),
        is_faithful=fidelity.is_faithful,
        is_exact=fidelity.is_exact,
        passes=len(passes),
        calls={number: tuple(sorted(calls)) for number, calls in chosen.items()},
    )


class _StateWatch:
    """Stores a sample's state after every call."""

    def __init__(
        self, program: OnDevice, writer: TensorWriter, verdict: Judgement, number: int
    ) -> None:
        self._writes, self._number = program.binary.writes, number
        self._limit_db, self._writer = verdict.limit_db, StateWriter(writer)
        self._reference = None
        if self._writes and number in verdict.telling_samples:
            with program.model.read(REFERENCE) as reader:
                self._reference = StateLog(reader.state(number))

    def first_goes_wrong(self, turn: int, call: Call, execution: Execution) -> bool:
        is_wrong = False
        for write in (it for it in self._writes if it.method == call.method):
            key = TensorKey("state", self._number, write.debug_handle, 0, turn)
            value = as_tensor(execution.outputs[write.position])
            self._writer.write(key, call.method, write.name, value)
            right = self._reference.value(write.name, turn) if self._reference else None
            if right is not None and measure(right, value).problem(self._limit_db):
                is_wrong, self._reference = True, None
        return is_wrong


def _write_taps(
    writer: TensorWriter, binary: Binary, number: int, turn: int, call: Call, execution: Execution
) -> None:
    for tap, position in zip(binary.taps, binary.tap_positions, strict=True):
        if tap.method == call.method:
            key = TensorKey(tap.kind, number, tap.debug_handle, tap.output_index, turn)
            value = _as_tapped(tap, as_tensor(execution.outputs[position]))
            writer.write(to_row(key, value, tap.scale, tap.zero_point, tap.method))


def _as_tapped(tap: Tap, value: torch.Tensor) -> torch.Tensor:
    """A backend may fold a quantize into the operator before it, and return that dequantized."""
    if tap.scale is not None and value.is_floating_point():
        steps = (value.double() / tap.scale).round() + (tap.zero_point or 0)
        limits = torch.iinfo(getattr(torch, tap.dtype))
        return steps.clamp(limits.min, limits.max).to(getattr(torch, tap.dtype))
    return value.long() if tap.is_narrowed else value
