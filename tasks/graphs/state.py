"""A model's state from call to call: in modules that share it, and as it is stored."""

import contextlib
import os
import tempfile
import weakref
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import torch

from opgap.artifacts.tables.state import only_changes, whole
from opgap.artifacts.tables.tensors import TensorKey, TensorRow, TensorWriter
from opgap.tasks.graphs.tensors import from_row, to_row


def buffers_of(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    return dict(module.named_buffers(remove_duplicate=False))


def tie_state(modules: Iterable[torch.nn.Module], names: Iterable[str]) -> dict[str, torch.Tensor]:
    """Gives the modules one tensor for each of the named buffers, and returns those."""
    wanted, tied = {*names}, dict[str, torch.Tensor]()
    for module in modules:
        for name, buffer in buffers_of(module).items():
            if name in wanted:
                owner, _, own = name.rpartition(".")
                setattr(module.get_submodule(owner), own, tied.setdefault(name, buffer))
    return tied


@contextlib.contextmanager
def values_restored(tensors: Iterable[torch.Tensor]) -> Iterator[None]:
    saved = [(tensor, tensor.clone()) for tensor in tensors]
    try:
        yield
    finally:
        for tensor, value in saved:
            tensor.detach().copy_(value)


class StateWriter:
    """Stores one sample's state after each call."""

    def __init__(self, writer: TensorWriter) -> None:
        self._writer, self._last = writer, dict[str, TensorRow]()

    def write(self, key: TensorKey, method: str, name: str, value: torch.Tensor) -> None:
        row = to_row(key, value, method=method, node_id=name)
        self._writer.write(only_changes(row, self._last.get(name)))
        self._last[name] = row


class _Spilled(NamedTuple):
    row: TensorRow
    """Without its data."""
    offset: int
    size: int


class StateLog:
    """One sample's stored state. Reading its calls in order is the cheapest."""

    def __init__(self, rows: Iterable[TensorRow]) -> None:
        self._rows: dict[int, dict[str, _Spilled]] = defaultdict(dict)
        # The state of all calls may not fit into memory.
        self._data = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._data.close)
        for row in rows:
            place = self._data.tell(), self._data.write(row.data)
            self._rows[row.call][str(row.node_id)] = _Spilled(replace(row, data=b""), *place)
        self._data.flush()
        self.calls = sorted(self._rows)
        self.names = {name for rows in self._rows.values() for name in rows}
        self._known: dict[str, tuple[int, TensorRow | None]] = {}

    def written_in(self, call: int) -> Collection[str]:
        return self._rows[call].keys()

    def stored(self, name: str, call: int) -> TensorRow:
        row, offset, size = self._rows[call][name]
        return replace(row, data=os.pread(self._data.fileno(), size, offset))

    def after(self, call: int) -> Mapping[str, torch.Tensor]:
        """What has been written to so far."""
        values = ((name, self.value(name, call)) for name in self.names)
        return {name: value for name, value in values if value is not None}

    def with_changes(self, name: str, call: int) -> tuple[torch.Tensor, torch.Tensor]:
        """The value after a call that writes it, and which of its elements are new."""
        before, after = self.value(name, call - 1), self.value(name, call)
        assert after is not None
        return after, after.ne(before if before is not None and before.shape == after.shape else 0)

    def value(self, name: str, call: int) -> torch.Tensor | None:
        reached, row = self._known.get(name, (-1, None))
        if reached > call:
            reached, row = -1, None
        due = [turn for turn in range(reached + 1, call + 1) if name in self._rows[turn]]
        wholes = (at for at, it in enumerate(due) if self._rows[it][name].row.changed_axis is None)
        for turn in due[max(wholes, default=0) :]:
            row = whole(self.stored(name, turn), row)
        self._known[name] = call, row
        return from_row(row) if row else None
