"""A sample is a sequence of calls, which starts from the model's state as it was loaded."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, overload

from opgap.artifacts.facts import ModelFacts, OutputLayout
from opgap.artifacts.files import INPUTS
from opgap.artifacts.tables.tensors import TensorReader, TensorWriter
from opgap.configs.dims import Size
from opgap.tasks.graphs.layouts import lay_out
from opgap.tasks.graphs.progress import counted
from opgap.tasks.graphs.sizes import resize
from opgap.tasks.graphs.tensors import read_sequence, write_sequence

_CALLS_IN_MEMORY = 16
ItemT = TypeVar("ItemT")


class Call(NamedTuple):
    method: str
    inputs: Sequence[Any]


Sample = Sequence[Call]
Schedule = tuple[tuple[str, ...], ...]
"""The method of each call of each sample."""


class _OnDemand(Sequence[ItemT]):
    def __init__(self, read: Callable[[int], ItemT], places: range) -> None:
        self._read, self._places = read, places

    def __len__(self) -> int:
        return len(self._places)

    @overload
    def __getitem__(self, at: int) -> ItemT: ...
    @overload
    def __getitem__(self, at: slice) -> Sequence[ItemT]: ...
    def __getitem__(self, at: int | slice) -> ItemT | Sequence[ItemT]:
        places = self._places[at]
        return _OnDemand(self._read, places) if isinstance(places, range) else self._read(places)

    def __iter__(self) -> Iterator[ItemT]:
        return map(self._read, self._places)


def lazy_sample(read: Callable[[int], Call], count: int) -> Sample:
    """Reads each call when it is wanted, so a long one takes no more memory than a short one."""
    # A call keeps its tensors while it is in use, since a program may write into them.
    return _OnDemand(functools.lru_cache(_CALLS_IN_MEMORY)(read), range(count))


def mapped(function: Callable[[Call], Call], sample: Sample) -> Sample:
    return lazy_sample(lambda turn: function(sample[turn]), len(sample))


def write_samples(path: Path, samples: Iterable[Iterable[Call]]) -> Schedule:
    schedule = []
    with TensorWriter(path) as writer:
        for number, sample in enumerate(samples):
            methods = []
            for turn, call in enumerate(sample):
                write_sequence(writer, "input", number, call.inputs, turn, call.method)
                methods.append(call.method)
            schedule.append(tuple(methods))
    return tuple(schedule)


def read_sample(reader: TensorReader, number: int, methods: Sequence[str]) -> Sample:
    """With the tensors as they are stored. The reader has to stay open."""

    def read(turn: int) -> Call:
        return Call(methods[turn], read_sequence(reader, "input", number, turn))

    return lazy_sample(read, len(methods))


@contextlib.contextmanager
def open_samples(path: Path, schedule: Schedule) -> Iterator[Sequence[Sample]]:
    """All of a table's samples, each read when it is wanted."""
    with TensorReader(path) as reader:
        yield _OnDemand(lambda at: read_sample(reader, at, schedule[at]), range(len(schedule)))


def first_of_each_method(sample: Sample) -> Sample:
    first: dict[str, Call] = {}
    for call in sample:
        first.setdefault(call.method, call)
    return [*first.values()]


@dataclass(frozen=True)
class ModelData:
    """An exported model's samples, and what eager PyTorch made of them."""

    facts: ModelFacts
    path_of: Callable[[str], Path]
    """Finds one of its tables by its file name."""
    scoring: Callable[[str], Path] | None = None
    """The same for its labels, if it has metrics."""
    layouts: Sequence[OutputLayout] = ()

    def samples(
        self,
        numbers: Iterable[int],
        cast_to: str | None = None,
        size: Size | None = None,
        table: str = INPUTS,
    ) -> Iterator[Sample]:
        """As a program takes them. Without a size, each keeps its own."""
        interfaces = self.facts.interfaces

        def prepared(call: Call) -> Call:
            arguments = interfaces[call.method].arguments
            tensors = resize(arguments, call.inputs, size) if size else call.inputs
            return Call(call.method, lay_out(arguments, tensors, cast_to))

        # It closes with the last of its samples.
        reader = self.read(table)
        for number in counted([*numbers], "sample"):
            yield mapped(prepared, read_sample(reader, number, self.facts.calls_of(number, table)))

    def example(
        self, method: str, cast_to: str | None = None, size: Size | None = None
    ) -> tuple[Any, ...]:
        """The method's first inputs. Without a size, at the one that it was exported at."""
        interface, facts = self.facts.interfaces[method], self.facts
        number = next(it for it in facts.samples_at(None) if method in facts.calls_of(it))
        with self.read(INPUTS) as reader:
            tensors = read_sequence(reader, "input", number, facts.calls_of(number).index(method))
        if size := size or interface.traced:
            tensors = resize(interface.arguments, tensors, size)
        return lay_out(interface.arguments, tensors, cast_to)

    def calibration(
        self, size: Size | None = None, spares_samples: bool = False
    ) -> Iterator[Sample]:
        table, numbers = self.facts.calibration(spares_samples)
        return self.samples(numbers, size=size, table=table)

    def read(self, table: str) -> TensorReader:
        return TensorReader(self.path_of(table))
