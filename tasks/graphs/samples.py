"""A sample is a sequence of calls, which starts from the model's state as it was loaded."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from opgap.artifacts.files import INPUTS
from opgap.artifacts.records import ModelFacts
from opgap.artifacts.tables.tensors import TensorKey, TensorReader, TensorWriter
from opgap.configs.dims import Size
from opgap.configs.targets import FORWARD
from opgap.tasks.graphs.sizes import resize
from opgap.tasks.graphs.tensors import from_row, lay_out, to_row


class Call(NamedTuple):
    method: str
    inputs: Sequence[Any]


Sample = Sequence[Call]


def write_samples(path: Path, samples: Iterable[Sample]) -> int:
    """Returns their number."""
    count = 0
    with TensorWriter(path) as writer:
        for count, sample in enumerate(samples, 1):
            for turn, call in enumerate(sample):
                for index, value in enumerate(call.inputs):
                    row = to_row(TensorKey("input", count - 1, None, index, turn), value)
                    writer.write(replace(row, method=call.method))
    return count


def read_sample(reader: TensorReader, number: int) -> Sample:
    """With the tensors as they are stored. A model that takes none has no rows, and one call."""
    calls = [Call(rows[0].method, [*map(from_row, rows)]) for rows in reader.calls("input", number)]
    return calls or [Call(FORWARD, [])]


@dataclass(frozen=True)
class ModelData:
    """An exported model's samples, and what eager PyTorch made of them."""

    facts: ModelFacts
    path_of: Callable[[str], Path]
    """Finds one of its tables by its file name."""

    def samples(
        self,
        numbers: Iterable[int],
        cast_to: str | None = None,
        size: Size | None = None,
        table: str = INPUTS,
    ) -> Iterator[Sample]:
        """As a program takes them. Without a size, each keeps its own."""
        arguments = self.facts.arguments

        def prepared(call: Call) -> Call:
            tensors = resize(arguments, call.inputs, size) if size else call.inputs
            return Call(call.method, lay_out(arguments, tensors, cast_to))

        with self.read(table) as reader:
            for number in numbers:
                yield [*map(prepared, read_sample(reader, number))]

    def first_inputs(
        self, number: int = 0, cast_to: str | None = None, size: Size | None = None
    ) -> tuple[Any, ...]:
        (sample,) = self.samples([number], cast_to, size)
        return tuple(sample[0].inputs)

    def calibration(self, size: Size | None = None) -> Iterator[Sample]:
        table, numbers = self.facts.calibration
        return self.samples(numbers, size=size, table=table)

    def read(self, table: str) -> TensorReader:
        return TensorReader(self.path_of(table))
