"""Whether taps or a dump left a program's final outputs as they ship."""

import contextlib
from collections.abc import Sequence
from typing import Any

from opgap.artifacts.results import DEVICE, EAGER_OUTPUTS, Exported, Ran
from opgap.artifacts.store import Store
from opgap.artifacts.tensors import TensorReader, TensorWriter
from opgap.configs.targets import DEFAULT_LIMITS_DB, Target
from opgap.tasks.gap.metrics import measure
from opgap.tasks.graphs.tensors import read_sequence, write_sequence

_FAITHFUL_MARGIN_DB = 20.0
_SAME_NOISE_DB = 6.0


class Fidelity(contextlib.ExitStack):
    def __init__(self, store: Store, target: Target, exported: Exported, shipped: Ran) -> None:
        super().__init__()
        self.is_faithful = self.is_exact = True
        self._precision = target.precision
        self._shipped = self.enter_context(TensorReader(store.path(shipped, DEVICE)))
        self._eager = self.enter_context(TensorReader(store.path(exported, EAGER_OUTPUTS)))

    def write(self, writer: TensorWriter, sample: int, instrumented: Sequence[Any]) -> None:
        """Stores one sample's outputs from both programs, and compares them."""
        for row in self._shipped.sequence("output", sample):
            writer.write(row)
        write_sequence(writer, "tapped_output", sample, instrumented)
        self.compare(sample, instrumented)

    def compare(self, sample: int, instrumented: Sequence[Any]) -> None:
        eager, shipped = (
            read_sequence(it, "output", sample) for it in (self._eager, self._shipped)
        )
        for triple in zip(eager, shipped, instrumented, strict=True):
            self.is_faithful &= differs_by_rounding(self._precision, *triple)
            self.is_exact &= measure(*triple[1:]).is_exact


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
