"""Which calls and samples pass: in dB, by their tokens, by agreement, or by the model's metrics."""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean, mode

from opgap.artifacts.facts import ModelFacts, Sizing
from opgap.artifacts.report.calls import CallReport
from opgap.artifacts.report.metrics import Flip
from opgap.artifacts.report.schema import OutputGap, SizeReport
from opgap.configs.dims import Size, size_text
from opgap.configs.metrics import Criteria
from opgap.tasks.engine.metrics import EXACT_DB, Gap, worst
from opgap.tasks.engine.scoring.score import Score
from opgap.tasks.engine.tokens import TokenGap, mean_of

_MOST_TELLING_SAMPLES = 3
_GROWTH_DB, _ROUNDING_DB = 3.0, 120.0
_FALLING_SHARE = 0.75
_BLAMED_DB, _RESIZED_DB = 3.0, 10.0


@dataclass(frozen=True)
class CallGap:
    method: str
    outputs: list[Gap]
    token: TokenGap | None = None
    """Of a call that generates one."""
    agreements: dict[int, tuple[int, int]] = field(default_factory=dict)
    """For each output that is a decision, how many of its elements agree, and of how many."""
    is_scored: bool = False
    """The model's metrics speak for it."""
    is_resized: bool = False

    @property
    def worst(self) -> Gap:
        return worst(self.outputs or [Gap(EXACT_DB)])


@dataclass(frozen=True)
class Judgement:
    facts: ModelFacts
    criteria: Criteria
    calls: dict[int, list[CallGap]]
    """Those that were made, by sample."""
    scores: Sequence[Score] = ()
    flips: Sequence[Flip] = ()

    @functools.cached_property
    def missed(self) -> list[Score]:
        return [score for score in self.scores if not score.holds]

    @functools.cached_property
    def metrics_excuse(self) -> bool:
        """They hold, and what error there is may be the precision's."""
        is_rounded = not self.criteria.precision.is_full and self.facts.diverging_module is None
        return (
            is_rounded
            and not self.missed
            and any(it.metric.has_limit and it.count for it in self.scores)
        )

    @functools.cached_property
    def limit_db(self) -> float:
        """What errors are blamed by. Where a metric fails above it, the worst still count."""
        limit_db, level_db = self.criteria.limit_db, self.overall.rank_db
        is_lost = any(it.allowance >= 0 for it in self.missed) and level_db < _ROUNDING_DB
        return max(limit_db, level_db + _BLAMED_DB) if is_lost else limit_db

    @functools.cached_property
    def agreements(self) -> dict[tuple[str, int], float]:
        """By method and output, over all calls."""
        counts = defaultdict(list)
        for call in itertools.chain(*self.calls.values()):
            for index, pair in call.agreements.items():
                counts[call.method, index].append(pair)
        totals = {key: [*map(sum, zip(*pairs, strict=True))] for key, pairs in counts.items()}
        return {key: same / total if total else 1.0 for key, (same, total) in totals.items()}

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
    def passes(self) -> bool:
        """As far as the outputs tell."""
        return not (self.failing_samples or self.missed)

    @property
    def figure(self) -> float | None:
        """The one that a user weighs against size. It is the same as a cell's `figure`."""
        if self.scores:
            return min(self.scores, key=lambda it: not it.metric.has_limit).device
        if self.tokens:
            return self.tokens.kl
        return min(self.agreements.values()) if self._only_decides else self.overall.sqnr_db

    @property
    def level_db(self) -> float:
        """Higher is better, and it moves smoothly where a metric moves in steps."""
        if self.tokens or self._only_decides:
            error = self.tokens.kl if self.tokens else (1 - fmean(self.agreements.values())) ** 2
            return -10 * math.log10(min(max(error, 1e-20), 1e20))
        return fmean(max(gap.rank_db, -EXACT_DB) for gap in self.gaps.values())

    @property
    def _only_decides(self) -> bool:
        return len(self.agreements) == len(self.facts.output_names)

    def on(self, samples: Collection[int]) -> "Judgement":
        calls = {sample: calls for sample, calls in self.calls.items() if sample in samples}
        return replace(self, calls=calls, scores=[it.on(samples) for it in self.scores], flips=())

    @functools.cached_property
    def is_excused(self) -> bool:
        """It passes with outputs that would not in dB."""
        is_lenient = self.metrics_excuse or self.agreements
        is_off = self.overall.mismatches or self.overall.rank_db < self.limit_db
        return bool(is_lenient and is_off and not self.failing_samples)

    @property
    def telling_samples(self) -> list[int]:
        """Those that are looked into, even if they pass, where the verdict does not rest on dB."""
        if self.tokens:
            return (self.failing_samples or self.worst_first)[:1]
        is_wanted = self.is_excused or self.facts.tap_samples
        return (self.failing_samples or self.worst_first * bool(is_wanted))[:_MOST_TELLING_SAMPLES]

    def problem(self, call: CallGap) -> str | None:
        """Tokens are judged by their mean, and only where that fails does a single one."""
        is_decoder = (
            self.tokens and self.facts.prompts and call.method == self.facts.prompts.decoder
        )
        if self.tokens and is_decoder and not self.metrics_excuse:
            is_failing = call.token and (self.missed or self.tokens.problem(self.criteria.tokens))
            return call.token.problem(self.criteria.tokens) if call.token and is_failing else None
        problems = (self._of_output(call, *it, self.limit_db) for it in enumerate(call.outputs))
        return next(filter(None, problems), None)

    @functools.cached_property
    def _worst_scored_db(self) -> float:
        """A sample that was made for another size has no label, and is held to the others."""
        return worst(it.worst for own in self.calls.values() for it in own if it.is_scored).rank_db

    def _of_output(self, call: CallGap, index: int, gap: Gap, limit_db: float) -> str | None:
        is_excused = call.is_scored and self.metrics_excuse
        if call.is_resized and self.metrics_excuse:
            limit_db = min(limit_db, self._worst_scored_db - _RESIZED_DB)
        if index not in call.agreements or gap.wrong_shape:
            return gap.problem(-math.inf if is_excused else limit_db)
        share, least = self.agreements[call.method, index], self.criteria.min_agreement
        if is_excused or not gap.mismatches or (share >= least and not self.missed):
            return None
        return f"{share:.1%} of its integers agree" + f", below {least:.0%}" * (share < least)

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
                strictest = min(made, key=lambda call: (call.is_scored, call.is_resized))
                problem = self._of_output(strictest, index, gap, self.criteria.limit_db)
                if self.tokens and any(call.token for call in made) and not self.metrics_excuse:
                    problem = self.tokens.problem(self.criteria.tokens)
                yield OutputGap(
                    name=name,
                    sqnr_db=gap.sqnr_db,
                    max_abs_error=gap.max_abs_error,
                    problem=problem,
                    agreement=self.agreements.get((method, index)),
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
