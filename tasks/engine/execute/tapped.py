"""Runs the samples through the tapped programs, and stores the tensors of the chosen calls."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from opgap.artifacts.files import REFERENCE
from opgap.artifacts.records import Binary, Tap, TensorCapture
from opgap.artifacts.tables.tensors import TensorKey, TensorWriter
from opgap.tasks.devices.base import Execution
from opgap.tasks.engine.compare.choosing import calls_to_tap, samples_to_tap
from opgap.tasks.engine.compare.verdict import Judgement
from opgap.tasks.engine.execute.fidelity import Fidelity
from opgap.tasks.engine.execute.on_device import OnDevice
from opgap.tasks.graphs.gaps import measure
from opgap.tasks.graphs.samples import Call
from opgap.tasks.graphs.state import StateLog, StateWriter
from opgap.tasks.graphs.tensors import as_tensor, to_row

_DROP_DB = 8.0
_MOST_DROPS = 3


def run_tapped(
    passes: Sequence[Callable[[], OnDevice]], verdict: Judgement, fidelity: Fidelity, table: Path
) -> TensorCapture:
    """One program at a time, so that the device holds only one pass's taps."""
    chosen, taps = calls_to_tap(verdict), list[Tap]()
    numbers = samples_to_tap(verdict)
    with TensorWriter(table) as writer:
        fidelity.keep_outputs(sorted({*verdict.calls} - {*numbers}), writer)
        for load in passes:
            with load() as program:
                for number, sample in program.samples(numbers):
                    # The first pass has the state, and may find that it goes wrong at another call.
                    watch = _StateWatch(program, writer, verdict, number)
                    sample = sample[: len(verdict.calls[number])]
                    for turn, execution in enumerate(program.run(number, sample)):
                        call = sample[turn]
                        if watch.store_and_check(turn, call, execution):
                            chosen[number].add(turn)
                        if turn in chosen[number]:
                            _write_taps(writer, program.binary, number, turn, call, execution)
                        outputs = program.model_outputs(call, execution)
                        is_kept = turn in chosen[number] or not verdict.facts.has_large_outputs
                        is_kept = is_kept and load is passes[0]
                        fidelity.compare(number, turn, outputs, writer if is_kept else None)
                taps += program.binary.taps
    return TensorCapture(
        taps=tuple(taps),
        is_faithful=fidelity.is_faithful,
        is_exact=fidelity.is_exact,
        passes=len(passes),
        calls={number: tuple(sorted(chosen[number])) for number in numbers},
    )


class _StateWatch:
    """Stores a sample's state after every call, and notices where its SQNR drops."""

    def __init__(
        self, program: OnDevice, writer: TensorWriter, verdict: Judgement, number: int
    ) -> None:
        self._writes, self._number = program.binary.writes, number
        self._limit_db, self._writer = verdict.limit_db, StateWriter(writer)
        self._reference, self._lowest_db, self._drops = StateLog(()), dict[str, float](), 0
        if self._writes and number in verdict.inspected_samples:
            with program.model.read(REFERENCE) as reader:
                self._reference = StateLog(reader.state(number))

    def store_and_check(self, turn: int, call: Call, execution: Execution) -> bool:
        """Whether the state has dropped in this call."""
        has_dropped = False
        for write in (it for it in self._writes if it.method == call.method):
            key = TensorKey("state", self._number, write.debug_handle, 0, turn)
            value = as_tensor(execution.outputs[write.position])
            self._writer.write(key, call.method, write.name, value)
            if self._drops < _MOST_DROPS and write.name in self._reference.written_in(turn):
                has_dropped |= self._is_new_low(write.name, turn, value)
        self._drops += has_dropped
        return has_dropped

    def _is_new_low(self, name: str, turn: int, value: torch.Tensor) -> bool:
        right, is_new = self._reference.with_changes(name, turn)
        if right.shape == value.shape and is_new.any():
            right, value = right[is_new], value[is_new]
        level, lowest = measure(right, value).rank_db, self._lowest_db.get(name, math.inf)
        self._lowest_db[name] = min(level, lowest)
        return level < min(self._limit_db, lowest - _DROP_DB)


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
