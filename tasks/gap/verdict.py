"""The shipped program's outputs against eager PyTorch's."""

import functools
from dataclasses import dataclass

from opgap.artifacts.report import SizeReport
from opgap.artifacts.results import DEVICE, EAGER_OUTPUTS, Exported, Ran, Sizing
from opgap.artifacts.store import Store
from opgap.artifacts.tensors import TensorReader
from opgap.configs.dims import Size, size_text
from opgap.tasks.gap.metrics import Gap, measure, worst
from opgap.tasks.graphs.tensors import read_sequence


@dataclass(frozen=True)
class Verdict:
    limit_db: float
    gaps: dict[int, list[Gap]]
    """For each sample that ran, the gap of each output."""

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


def judge(store: Store, exported: Exported, ran: Ran, limit_db: float) -> Verdict:
    with (
        TensorReader(store.path(exported, EAGER_OUTPUTS)) as eager,
        TensorReader(store.path(ran, DEVICE)) as shipped,
    ):

        def gaps(sample: int) -> list[Gap]:
            right, wrong = (read_sequence(reader, "output", sample) for reader in (eager, shipped))
            return [measure(*pair) for pair in zip(right, wrong, strict=True)]

        return Verdict(limit_db, {sample: gaps(sample) for sample in ran.samples_of(exported)})


def judge_size(store: Store, exported: Exported, ran: Ran, limit_db: float) -> SizeReport:
    """Of a run that had samples of only one size."""
    assert exported.sizing is not None
    size = exported.sizing.of_sample[ran.samples_of(exported)[0]]
    return judge(store, exported, ran, limit_db).at_size(exported.sizing, size)


def fails_or_got_worse(
    store: Store, exported: Exported, ran: Ran, limit_db: float, worse_below_db: float | None
) -> bool:
    verdict = judge(store, exported, ran, limit_db)
    is_worse = worse_below_db is not None and worst(verdict.by_output).rank_db < worse_below_db
    return bool(verdict.failing_samples) or is_worse
