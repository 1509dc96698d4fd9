"""One program on its device, with the samples at hand."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from opgap.artifacts.files import EAGER_OUTPUTS, REFERENCE
from opgap.artifacts.records import Binary
from opgap.artifacts.tables.tensors import TensorKey, TensorReader
from opgap.tasks.compat.pytorch import pytree
from opgap.tasks.devices.base import Device, Execution, Hints, Refused
from opgap.tasks.devices.borders import WithBorders, borders_in
from opgap.tasks.devices.contents import methods_in
from opgap.tasks.graphs.samples import Call, ModelData, Sample

_STATE_IS_LOST = (
    "This device's runner loads the program anew for each call, so the model's state is lost"
    " between calls. To keep it, use an executor_runner that has --server_mode, or opgap-runner."
)


class OnDevice(contextlib.ExitStack):
    def __init__(
        self,
        device: Device,
        file: Path,
        binary: Binary,
        model: ModelData,
        cast_to: str | None,
        data: Path | None = None,
        whole: Path | None = None,
    ) -> None:
        """`whole` is the .pte, which `file` may only stand for."""
        super().__init__()
        self.device, self.binary, self.model, self.cast_to = device, binary, model, cast_to
        self._session = device.open(file, data)
        if whole and (borders := borders_in(methods_in(whole))):
            self._session = WithBorders(self._session, borders)
        self._earlier: Sample = ()

    def samples(self, numbers: Sequence[int]) -> Iterator[tuple[int, Sample]]:
        return zip(numbers, self.model.samples(numbers, self.cast_to), strict=True)

    def start_afresh(self) -> None:
        """A program without state stays loaded, so that what a call leaves behind shows."""
        if self._earlier:
            self._session.reset()
            self._earlier = ()

    def call(self, call: Call, hints: Hints, so_far: Sample | None = None) -> Execution:
        """`so_far` has the calls since the start, this one included."""
        if self._earlier and not self.device.keeps_state:
            raise Refused(_STATE_IS_LOST)
        hints = replace(hints, earlier=self._earlier)
        if self.binary.is_stateful:
            self._earlier = so_far or [*self._earlier, call]
        execution = self._session.call(self.binary.method or call.method, call.inputs, hints)
        if not self.binary.is_stateful:
            return execution
        # An output would keep its method loaded past a reset, and QNN would go on using that one.
        return replace(
            execution, outputs=pytree.tree_map_only(torch.Tensor, torch.clone, execution.outputs)
        )

    def run(self, number: int, sample: Sample, executions: int = 1) -> Iterator[Execution]:
        """Each call's."""
        self.start_afresh()
        is_session = self.binary.is_stateful and len(sample) > 1 and self.device.keeps_state
        for turn, call in enumerate(sample):
            shape_of = partial(self.right_shape, number, turn, call.method)
            later = sample[turn + 1 :] if is_session else ()
            yield self.call(call, Hints(executions, shape_of, later=later), sample[: turn + 1])

    def model_outputs(self, call: Call, execution: Execution) -> list[Any]:
        return self.binary.model_outputs(self.model.facts, *call, execution.outputs)

    def right_shape(
        self, sample: int, call: int, method: str, position: int
    ) -> Sequence[int] | None:
        key = self._keys.get((method, position))
        reader = self._eager if key and key.kind == "output" else self._reference
        row = reader.get(key._replace(sample=sample, call=call)) if key else None
        return row.shape if row else None

    @functools.cached_property
    def _keys(self) -> dict[tuple[str, int | None], TensorKey]:
        binary, facts = self.binary, self.model.facts
        keys: dict[tuple[str, int | None], TensorKey] = {
            (tap.method, at): TensorKey(tap.kind, 0, tap.debug_handle, tap.output_index)
            for tap, at in zip(binary.taps, binary.tap_positions, strict=True)
        }
        for method in facts.interfaces:
            for index, at in enumerate(binary.output_positions[facts.outputs_of(method)]):
                keys[method, at] = TensorKey("output", 0, None, index)
        return keys

    @functools.cached_property
    def _reference(self) -> TensorReader:
        return self.enter_context(self.model.read(REFERENCE))

    @functools.cached_property
    def _eager(self) -> TensorReader:
        return self.enter_context(self.model.read(EAGER_OUTPUTS))
