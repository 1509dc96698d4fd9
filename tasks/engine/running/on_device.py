"""One program on its device, with the samples at hand."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from opgap.artifacts.files import REFERENCE
from opgap.artifacts.records import Binary
from opgap.artifacts.tables.tensors import TensorKey, TensorReader
from opgap.tasks.devices.base import Device, Execution, Hints, Refused
from opgap.tasks.graphs.samples import ModelData, Sample


class OnDevice(contextlib.ExitStack):
    def __init__(
        self,
        device: Device,
        file: Path,
        binary: Binary,
        model: ModelData,
        cast_to: str | None,
        data: Path | None = None,
    ) -> None:
        super().__init__()
        self.device, self.binary, self._model, self._cast_to = device, binary, model, cast_to
        self._session, self._is_fresh = device.open(file, data), True

    def samples(self, numbers: Sequence[int]) -> Iterator[tuple[int, Sample]]:
        return zip(numbers, self._model.samples(numbers, self._cast_to), strict=True)

    def run(self, number: int, sample: Sample, executions: int = 1) -> Iterator[Execution]:
        """Each call's. Only state is reset, so that what else a call leaves behind still shows."""
        if self.binary.is_stateful and len(sample) > 1 and not self.device.keeps_state:
            raise Refused("This device starts afresh for each call, so it cannot keep the state.")
        if self.binary.is_stateful and not self._is_fresh:
            self._session.reset()
        self._is_fresh = False
        for turn, call in enumerate(sample):
            hints = Hints(executions, partial(self._right_shape, number, turn))
            yield self._session.call(self.binary.method or call.method, call.inputs, hints)

    def model_outputs(self, execution: Execution) -> list[Any]:
        return [execution.outputs[position] for position in self.binary.output_positions]

    def _right_shape(self, sample: int, call: int, position: int) -> Sequence[int] | None:
        key = self._keys.get(position)
        row = self._reference.get(key._replace(sample=sample, call=call)) if key else None
        return row.shape if row else None

    @functools.cached_property
    def _keys(self) -> dict[int, TensorKey]:
        binary = self.binary
        taps = zip(binary.tap_positions, binary.taps, strict=True)
        return {
            **{at: TensorKey(tap.kind, 0, tap.debug_handle, tap.output_index) for at, tap in taps},
            **{at: TensorKey("output", 0, None, i) for i, at in enumerate(binary.output_positions)},
        }

    @functools.cached_property
    def _reference(self) -> TensorReader:
        return self.enter_context(self._model.read(REFERENCE))
