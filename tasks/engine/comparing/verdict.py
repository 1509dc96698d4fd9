"""The shipped program's outputs against eager PyTorch's."""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, mode

from opgap.artifacts.facts import ModelFacts, Sizing
from opgap.artifacts.files import EAGER_OUTPUTS
from opgap.artifacts.records import Replay
from opgap.artifacts.report.calls import CallReport
from opgap.artifacts.report.schema import OutputGap, SizeReport
from opgap.artifacts.tables.tensors import TensorReader
from opgap.configs.dims import Size, size_text
from opgap.configs.precisions import TokenLimits
from opgap.tasks.engine.comparing.tokens import TokenGap, compare_logits, mean_of
from opgap.tasks.engine.metrics import EXACT_DB, Gap, measure, worst
from opgap.tasks.graphs.samples import ModelData
from opgap.tasks.graphs.tensors import read_sequence

_MOST_TELLING_SAMPLES = 3
_GROWTH_DB, _ROUNDING_DB = 3.0, 120.0
_FALLING_SHARE = 0.75


@dataclass(frozen=True)
class CallGap:
    method: str
    outputs: list[Gap]
    token: TokenGap | None = None
    """Of a call that generates one."""

    @property
    def worst(self) -> Gap:
        return worst(self.outputs or [Gap(EXACT_DB)])


@dataclass(frozen=True)
class Judgement:
    facts: ModelFacts
    limit_db: float
    token_limits: TokenLimits
    calls: dict[int, list[CallGap]]
    """Those that were made, by sample."""

    @functools.cached_property
    def gaps(self) -> dict[int, Gap]:
        """Each sample's worst."""
        return {sample: worst(it.worst for it in calls) for sample, calls in self.calls.items()}

    @functools.cached_property
    def overall(self) -> Gap:
        return worst(self.gaps.values())

    @functools.cached_property
    def tokens(self) -> TokenGap | None:
        known = [it.token for calls in self.calls.values() for it in calls if it.token]
        return mean_of(known) if known else None

    @functools.cached_property
    def worst_first(self) -> list[int]:
        def rank(sample: int) -> float:
            tokens = [it.token for it in self.calls[sample] if it.token]
            return -mean_of(tokens).kl if tokens else self.gaps[sample].rank_db

        return sorted(self.calls, key=rank)

    @functools.cached_property
    def failing_samples(self) -> list[int]:
        """Worst first. Of prompts, the one that goes wrong soonest."""
        failing = [sample for sample in self.worst_first if self._problem(sample)]
        return sorted(failing, key=self.first_failing_calls) if self.tokens else failing

    @property
    def telling_samples(self) -> list[int]:
        """Those that are looked into. Of a model that generates there is one, even if it passes."""
        if self.tokens:
            return (self.failing_samples or self.worst_first)[:1]
        return self.failing_samples[:_MOST_TELLING_SAMPLES]

    def problem(self, call: CallGap) -> str | None:
        """Tokens are judged by their mean, and only where that fails does a single one."""
        if self.tokens and self.facts.prompts and call.method == self.facts.prompts.decoder:
            is_failing = call.token and self.tokens.problem(self.token_limits)
            return call.token.problem(self.token_limits) if call.token and is_failing else None
        return next(filter(None, (gap.problem(self.limit_db) for gap in call.outputs)), None)

    def first_failing_calls(self, sample: int) -> list[int]:
        """Of each method that has one."""
        first: dict[str, int] = {}
        for turn, call in enumerate(self.calls[sample]):
            if self.problem(call):
                first.setdefault(call.method, turn)
        return [*first.values()]

    def outputs(self) -> Iterator[OutputGap]:
        for method in self.facts.interfaces:
            made = [it for calls in self.calls.values() for it in calls if it.method == method]
            names = self.facts.output_names[self.facts.outputs_of(method)]
            for index, name in enumerate(names if made else ()):
                gap = worst(call.outputs[index] for call in made)
                problem = gap.problem(self.limit_db)
                if self.tokens and any(call.token for call in made):
                    problem = self.tokens.problem(self.token_limits)
                yield OutputGap(
                    name=name, sqnr_db=gap.sqnr_db, max_abs_error=gap.max_abs_error, problem=problem
                )

    def call_reports(self) -> Iterator[CallReport]:
        for sample, made in self.calls.items():
            for turn, method in enumerate(self.facts.calls_of(sample)):
                report = CallReport(sample=sample, call=turn, method=method, verdict="not_run")
                if turn < len(made):
                    verdict = "gap" if self.problem(made[turn]) else "pass"
                    level = made[turn].worst.sqnr_db if made[turn].outputs else None
                    found = {"verdict": verdict, "sqnr_db": level}
                    report = report.model_copy(update=found)
                yield report

    @property
    def error_grows(self) -> bool | None:
        """On the worst sample, for the method with the most calls. None with too few to tell."""
        calls = self.calls[(self.failing_samples or self.worst_first)[0]]
        method = mode([call.method for call in calls if call.outputs] or [""])
        levels = [max(it.worst.rank_db, -EXACT_DB) for it in calls if it.method == method]
        if len(levels) < 3 or not self.facts.state:
            return None
        falls = [later < earlier for earlier, later in itertools.combinations(levels, 2)]
        has_fallen = levels[-1] <= min(levels[0] - _GROWTH_DB, _ROUNDING_DB)
        return has_fallen and fmean(falls) >= _FALLING_SHARE

    def at_size(self, sizing: Sizing, size: Size, left_out: str | None = None) -> SizeReport:
        samples = [sample for sample in sizing.samples_at(size) if sample in self.gaps]
        if not samples:
            return SizeReport(dims=size, verdict="not_run", problem=left_out)
        problem = next((self._problem(it) for it in self.failing_samples if it in samples), None)
        return SizeReport(
            dims=size,
            verdict="gap" if problem else "pass",
            sqnr_db=worst(self.gaps[sample] for sample in samples).sqnr_db,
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
        return next(filter(None, map(self.problem, self.calls[sample])), None)


def judge(
    model: ModelData, replay: Replay, outputs: Path, limit_db: float, token_limits: TokenLimits
) -> Judgement:
    facts = model.facts
    with model.read(EAGER_OUTPUTS) as eager, TensorReader(outputs) as shipped:

        def gaps(sample: int) -> Iterator[CallGap]:
            for call, method in enumerate(facts.calls_of(sample)[: replay.cut_short.get(sample)]):
                right, wrong = (
                    read_sequence(it, "output", sample, call) for it in (eager, shipped)
                )
                token = None
                if facts.prompts and call >= facts.prompts.first_calls[sample]:
                    token = compare_logits(right[0][:, -1], wrong[0][:, -1])
                yield CallGap(
                    method, [measure(*it) for it in zip(right, wrong, strict=True)], token
                )

        calls = {sample: [*gaps(sample)] for sample in replay.samples_of(facts)}
    return Judgement(facts, limit_db, token_limits, calls)
