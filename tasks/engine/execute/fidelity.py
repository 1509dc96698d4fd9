"""Whether taps or a dump left a program's final outputs as they ship."""

import contextlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from opgap.artifacts.files import EAGER_OUTPUTS
from opgap.artifacts.tables.tensors import TensorReader, TensorWriter
from opgap.configs.precisions import Precision
from opgap.tasks.graphs.gaps import measure
from opgap.tasks.graphs.samples import ModelData
from opgap.tasks.graphs.tensors import read_sequence, write_sequence

_FAITHFUL_MARGIN_DB = 20.0
_SAME_NOISE_DB = 6.0


class Fidelity(contextlib.ExitStack):
    def __init__(self, precision: Precision, model: ModelData, shipped: Path) -> None:
        super().__init__()
        self.is_faithful = self.is_exact = True
        self._precision, self._facts = precision, model.facts
        self._shipped = self.enter_context(TensorReader(shipped))
        self._eager = self.enter_context(model.read(EAGER_OUTPUTS))

    def keep_outputs(self, samples: Iterable[int], writer: TensorWriter) -> None:
        """Of those that only the shipped program has run."""
        for sample in () if self._facts.has_large_outputs else samples:
            for call in range(len(self._facts.calls_of(sample))):
                for row in self._shipped.sequence("output", sample, call):
                    writer.write(row)

    def compare(
        self, sample: int, call: int, instrumented: Sequence[Any], writer: TensorWriter | None
    ) -> None:
        """With a writer, it also stores the call's outputs from both programs."""
        if writer:
            for row in self._shipped.sequence("output", sample, call):
                writer.write(row)
            method = self._facts.calls_of(sample)[call]
            write_sequence(writer, "tapped_output", sample, instrumented, call, method)
        sides = (read_sequence(it, "output", sample, call) for it in (self._eager, self._shipped))
        for eager, shipped, tapped in zip(*sides, instrumented, strict=True):
            self.is_faithful &= differs_by_rounding(self._precision, eager, shipped, tapped)
            self.is_exact &= measure(shipped, tapped).is_exact


def differs_by_rounding(precision: Precision, eager: Any, shipped: Any, tapped: Any) -> bool:
    """Whether the taps left an output as it ships, rounding aside."""
    limit_db = precision.limit_db
    change = measure(shipped, tapped)
    if change.problem(limit_db + _FAITHFUL_MARGIN_DB) is None:
        return True
    # In low precision, two orders of rounding differ by as much as each differs from float.
    noise_db = measure(eager, shipped).sqnr_db
    if precision.is_full or noise_db is None:
        return False
    return change.problem(max(limit_db, noise_db - _SAME_NOISE_DB)) is None
