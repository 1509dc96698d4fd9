"""The checks that a verdict is made of. Each says which calls of which output it judged."""

import functools
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from opgap.artifacts.facts import ModelFacts
from opgap.artifacts.report.metrics import Flip
from opgap.artifacts.report.schema import CheckKind
from opgap.configs.metrics import Criteria
from opgap.tasks.engine.compare.agreement import Agreement
from opgap.tasks.engine.compare.metrics.score import Score
from opgap.tasks.engine.compare.parts import Output, PartGaps, Place
from opgap.tasks.engine.compare.tokens import TokenGap, mean_of
from opgap.tasks.graphs.gaps import EXACT_DB, Gap, worst

_RESIZED_DB = 10.0


@dataclass(frozen=True)
class CallGap:
    method: str
    outputs: list[Gap]
    token: TokenGap | None = None
    """Of a call that generates one."""
    is_scored: bool = False
    """The model's metrics were computed on it."""

    @property
    def worst(self) -> Gap:
        return worst(self.outputs or [Gap(EXACT_DB)])


@dataclass(frozen=True)
class Measurements:
    """All that comparing a program's outputs with the float model's has found."""

    facts: ModelFacts
    criteria: Criteria
    calls: dict[int, list[CallGap]]
    """Those that were made, by sample."""
    parts: Sequence[PartGaps]
    agreements: Mapping[Output, Agreement]
    scores: Sequence[Score]
    flips: Sequence[Flip]
    notices_ruin: Callable[[str, Output, PartGaps | None], bool]
    """Whether the metric of that name would, of an output or of a part of it."""
    has_enough_samples: bool
    """For a metric to judge anything."""
    lost_classes: Mapping[Output, str]
    """A metric that holds all the same has overlooked that ruin."""

    @functools.cached_property
    def by_output(self) -> dict[Output, dict[Place, Gap]]:
        found: dict[Output, dict[Place, Gap]] = {}
        for sample, calls in self.calls.items():
            for turn, call in enumerate(calls):
                for index, gap in enumerate(call.outputs):
                    found.setdefault((call.method, index), {})[sample, turn] = gap
        return found

    @functools.cached_property
    def tokens(self) -> TokenGap | None:
        known = [it.token for calls in self.calls.values() for it in calls if it.token]
        return mean_of(known) if known else None

    @functools.cached_property
    def missed(self) -> list[Score]:
        return [score for score in self.scores if not score.holds]

    @property
    def metrics_may_judge(self) -> bool:
        is_exported_right = self.facts.diverging_module is None
        return is_exported_right and not (self.criteria.precision.is_full or self.missed)

    def call(self, place: Place) -> CallGap:
        return self.calls[place[0]][place[1]]


@dataclass(frozen=True)
class Check:
    kind: CheckKind
    output: Output
    problems: Mapping[Place, str | None]
    """Each call that it judged, with what is wrong there."""
    problem: str | None
    """Over all of them."""
    name: str = ""
    """Of the metric or the part."""
    part: PartGaps | None = None


def run_checks(measured: Measurements, limit_db: float) -> Iterator[Check]:
    """A call's output goes to the first that can judge it: a metric, tokens, agreement, or dB."""
    for output in measured.by_output:
        by_metrics = [*check_metrics(measured, output)]
        checks = [*by_metrics, *_check_the_rest(measured, output, by_metrics, limit_db)]
        for part in (it for it in measured.parts if it.output == output):
            # Where more is wrong, flat channels are only a symptom.
            if not (part.collapse and any(it.problem for it in checks)):
                checks.append(check_part(measured, part, by_metrics))
        yield from checks


def _check_the_rest(
    measured: Measurements, output: Output, by_metrics: Sequence[Check], limit_db: float
) -> Iterator[Check]:
    gaps, prompts = measured.by_output[output], measured.facts.prompts
    scored = {place for check in by_metrics for place in check.problems}
    rest = {place: gap for place, gap in gaps.items() if place not in scored}
    if rest and measured.tokens and prompts and output[0] == prompts.decoder:
        yield check_tokens(measured, output, rest)
    elif rest and output in measured.agreements:
        yield check_decision(measured, output, rest)
    elif rest:
        # A sample that was made for another size has no label, and is held to the others.
        level_db = worst(gaps[it] for it in scored).rank_db if scored else math.inf
        yield check_tensor(measured, output, rest, limit_db, level_db - _RESIZED_DB)


def check_metrics(measured: Measurements, output: Output) -> Iterator[Check]:
    """Metrics that hold say what a lower precision may cost. They excuse no NaN and no shape."""
    if not measured.metrics_may_judge:
        return
    gaps = {at: it for at, it in measured.by_output[output].items() if measured.call(at).is_scored}
    can_judge = gaps and measured.has_enough_samples and output not in measured.lost_classes
    for score in measured.scores if can_judge else ():
        if score.metric.has_limit and measured.notices_ruin(score.name, output, None):
            problems = {place: gap.breakdown for place, gap in gaps.items()}
            yield Check("metric", output, problems, worst(gaps.values()).breakdown, score.name)


def check_tokens(measured: Measurements, output: Output, places: Collection[Place]) -> Check:
    """By their mean, and only where that fails does a single one. They rest on earlier calls."""
    assert measured.tokens is not None
    limits = measured.criteria.tokens
    problem = measured.tokens.problem(limits)
    tokens = {at: measured.call(at).token if problem or measured.missed else None for at in places}
    problems = {at: it.problem(limits) if it else None for at, it in tokens.items()}
    return Check("token", output, problems, problem)


def check_decision(measured: Measurements, output: Output, gaps: Mapping[Place, Gap]) -> Check:
    agreement, least = measured.agreements[output], measured.criteria.min_agreement
    flipped = {place for place, gap in gaps.items() if gap.mismatches}
    problem, places = agreement.lost_class(least) or (None, set())
    if agreement.share < least or (measured.missed and flipped):
        below = f", below {least:.0%}" * (agreement.share < least)
        problem, places = f"{agreement.share:.1%} of its integers agree{below}", flipped
    problems = {at: it.breakdown or (problem if at in places else None) for at, it in gaps.items()}
    overall = worst(gaps.values()).breakdown or next(filter(None, problems.values()), None)
    return Check("decision", output, problems, overall)


def check_tensor(
    measured: Measurements,
    output: Output,
    gaps: Mapping[Place, Gap],
    limit_db: float,
    resized_limit_db: float,
) -> Check:
    def limit_at(sample: int) -> float:
        is_resized = sample >= measured.facts.given_samples
        return min(limit_db, resized_limit_db) if is_resized else limit_db

    problems = {place: gap.problem(limit_at(place[0])) for place, gap in gaps.items()}
    failing = [place for place, problem in problems.items() if problem]
    if not failing:
        return Check("tensor", output, problems, None)
    overall = worst(gaps[it] for it in failing).problem(max(limit_at(it) for it, _ in failing))
    return Check("tensor", output, problems, overall)


def check_part(measured: Measurements, part: PartGaps, by_metrics: Sequence[Check]) -> Check:
    criteria = measured.criteria
    limit_db = part.limit_db(criteria.limit_db, criteria.precision.is_quantized)
    failing = [at for at, gap in part.gaps.items() if gap.rank_db < limit_db]
    noticing = (it for it in by_metrics if measured.notices_ruin(it.name, part.output, part))
    if failing and (metric := next(noticing, None)):
        given = measured.facts.given_samples
        failing = [at for at in failing if at not in metric.problems and at[0] < given]
    problem = None
    if failing:
        gap = worst(part.gaps[it] for it in failing)
        problem = part.collapse or f"{part.name}: {gap.problem(criteria.limit_db)}"
    problems = dict.fromkeys(part.gaps) | dict.fromkeys(failing, problem)
    return Check("part", part.output, problems, problem, part.name, part)
