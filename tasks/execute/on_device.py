"""One program on its device, with the samples at hand."""

import contextlib
import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from opgap.artifacts.results import INPUTS, PTE, REFERENCE, Built
from opgap.artifacts.store import Store
from opgap.artifacts.tensors import TensorKey, TensorReader
from opgap.configs.errors import Unavailable
from opgap.configs.targets import Target
from opgap.tasks.backends.base import load_backend
from opgap.tasks.devices.base import Call, Device, Execution
from opgap.tasks.devices.host import Host
from opgap.tasks.devices.runner import Runner
from opgap.tasks.execute.venue import Venue
from opgap.tasks.graphs.tensors import lay_out, read_sequence


class OnDevice(contextlib.ExitStack):
    def __init__(self, store: Store, venue: Venue, built: Built) -> None:
        super().__init__()
        self._store, self._venue, self._built = store, venue, built
        self.device = _open_device(venue.target, built, venue.folder)
        self._inputs = self.enter_context(TensorReader(store.path(venue.exported, INPUTS)))

    def run(self, calls: Iterable[Call]) -> Iterator[Execution]:
        built = self._built
        program = self._store.path(built, PTE if self._venue.target.device else built.runnable)
        return self.device.run(program, calls, built.is_stateful)

    def call(self, sample: int, is_repeat: bool = False) -> Call:
        tensors = read_sequence(self._inputs, "input", sample)
        inputs = lay_out(self._venue.exported.arguments, tensors, self._venue.target.casts_to_half)
        return Call(inputs, is_repeat, functools.partial(self._right_shape, sample))

    def model_outputs(self, outputs: Sequence[Any]) -> list[Any]:
        return [outputs[position] for position in self._built.output_positions]

    def _right_shape(self, sample: int, position: int) -> Sequence[int] | None:
        key = self._keys.get(position)
        row = self._reference.get(key._replace(sample=sample)) if key else None
        return row.shape if row else None

    @functools.cached_property
    def _keys(self) -> dict[int, TensorKey]:
        built = self._built
        taps = zip(built.tap_positions, built.taps, strict=True)
        return {
            **{at: TensorKey(tap.kind, 0, tap.debug_handle, tap.output_index) for at, tap in taps},
            **{at: TensorKey("output", 0, None, i) for i, at in enumerate(built.output_positions)},
        }

    @functools.cached_property
    def _reference(self) -> TensorReader:
        return self.enter_context(TensorReader(self._store.path(self._venue.handled, REFERENCE)))


def _open_device(target: Target, built: Built, folder: str | None) -> Device:
    if target.device is None:
        backend = load_backend(target)
        return backend.device() if built.is_delegated else Host()
    if built.size_bytes is None:
        raise Unavailable("Without the vendor's SDK there is no .pte for the device to run.")
    assert folder is not None
    return Runner(target.device, folder)
