"""The shipped program's outputs against eager PyTorch's."""

import functools
from dataclasses import dataclass
from pathlib import Path

from opgap.artifacts.files import EAGER_OUTPUTS
from opgap.artifacts.records import Replay, Sizing
from opgap.artifacts.report.schema import SizeReport
from opgap.artifacts.tables.tensors import TensorReader
from opgap.configs.dims import Size, size_text
from opgap.tasks.engine.metrics import Gap, measure, worst
from opgap.tasks.graphs.samples import ModelData
from opgap.tasks.graphs.tensors import from_row


@dataclass(frozen=True)
class Judgement:
    limit_db: float
    gaps: dict[int, list[Gap]]
    """For each sample that ran, the gap of each output: the worst over its calls."""

    @functools.cached_property
    def by_output(self) -> list[Gap]:
        return [worst(column) for column in zip(*self.gaps.values(), strict=True)]

    @functools.cached_property
    def failing_samples(self) -> list[int]:
        """Worst first."""
        failing = [sample for sample in self.gaps if self._problem(sample)]
        return sorted(failing, key=lambda sample: worst(self.gaps[sample]).rank_db)

    def at_size(self, sizing: Sizing, size: Size, left_out: str | None = None) -> SizeReport:
        samples = [sample for sample in sizing.samples_at(size) if sample in self.gaps]
        if not samples:
            return SizeReport(dims=size, verdict="not_run", problem=left_out)
        problem = next((self._problem(it) for it in self.failing_samples if it in samples), None)
        return SizeReport(
            dims=size,
            verdict="gap" if problem else "pass",
            sqnr_db=worst(gap for sample in samples for gap in self.gaps[sample]).sqnr_db,
            samples=tuple(samples),
            problem=problem,
        )

    def stale_state(self, sizing: Sizing) -> str | None:
        first, again = sizing.revisit or (-1, -1)
        if first not in self.gaps or again not in self.failing_samples or self._problem(first):
            return None
        large, small = (size_text(sizing.of_sample[sample]) for sample in (first, first + 1))
        return (
            f"{large} is right at first, and wrong after a call at {small}. The loaded method"
            " keeps stale state from one size to the next."
        )

    def _problem(self, sample: int) -> str | None:
        return next(filter(None, (gap.problem(self.limit_db) for gap in self.gaps[sample])), None)


def judge(model: ModelData, replay: Replay, outputs: Path, limit_db: float) -> Judgement:
    with model.read(EAGER_OUTPUTS) as eager, TensorReader(outputs) as shipped:

        def gaps(sample: int) -> list[Gap]:
            calls = zip(eager.calls("output", sample), shipped.calls("output", sample), strict=True)
            by_call = [
                [
                    measure(from_row(right), from_row(wrong))
                    for right, wrong in zip(*it, strict=True)
                ]
                for it in calls
            ]
            return [worst(column) for column in zip(*by_call, strict=True)]

        return Judgement(limit_db, {it: gaps(it) for it in replay.samples_of(model.facts)})
