"""A verdict is a list of checks. It passes if none objects, and they have judged everything."""

import functools
import math
from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import Any

from opgap.tasks.engine.compare.checks import Check, Measurements, run_checks
from opgap.tasks.engine.compare.parts import Output, PartGaps, Place
from opgap.tasks.engine.compare.tokens import mean_of
from opgap.tasks.graphs.gaps import EXACT_DB, Gap, measure, worst

ROUNDING_DB = 120.0
_MOST_INSPECTED_SAMPLES = 3
_BLAMED_DB = 3.0


class Judgement(Measurements):
    @functools.cached_property
    def checks(self) -> list[Check]:
        return [*run_checks(self, self.limit_db)]

    @property
    def passes(self) -> bool:
        """As far as the outputs tell."""
        return not (self.problems or self.missed)

    @functools.cached_property
    def problems(self) -> dict[Place, str]:
        """The first of each call that has one."""
        found = (it for check in reversed(self.checks) for it in check.problems.items())
        return {place: problem for place, problem in found if problem}

    def unjudged(self) -> Iterator[tuple[Place, Output]]:
        """Each output of each call, of the samples that ran, that no check has judged."""
        whole = (check for check in self.checks if not check.part)
        judged = {(place, check.output) for check in whole for place in check.problems}
        for sample in self.calls:
            for turn, method in enumerate(self.facts.calls_of(sample)):
                outputs = ((method, it) for it in range(self.facts.interfaces[method].outputs))
                yield from (it for each in outputs if (it := ((sample, turn), each)) not in judged)

    @functools.cached_property
    def limit_db(self) -> float:
        """What errors are blamed by. Where a metric fails above it, the worst still count."""
        limit_db, level_db = self.criteria.limit_db, self.overall.rank_db
        is_lost = any(it.allowance >= 0 for it in self.missed) and level_db < ROUNDING_DB
        return max(limit_db, level_db + _BLAMED_DB) if is_lost else limit_db

    @functools.cached_property
    def gaps(self) -> dict[int, Gap]:
        """Each sample's worst output."""
        return {sample: worst(it.worst for it in calls) for sample, calls in self.calls.items()}

    @functools.cached_property
    def overall(self) -> Gap:
        return worst(self.gaps.values())

    @functools.cached_property
    def failing_parts(self) -> list[PartGaps]:
        """Those whose output is right as a whole, so that only they show what is wrong."""
        wrong = {it.output for it in self.checks if it.problem and not it.part}
        return [it.part for it in self.checks if it.part and it.problem and it.output not in wrong]

    def compare(self, place: Place, right: Sequence[Any], wrong: Sequence[Any]) -> list[Gap]:
        """Other outputs for that call, as wholes and in the parts that fail on the device."""
        gaps = [measure(*pair) for pair in zip(right, wrong, strict=True)]
        for part in self.failing_parts:
            method, at = part.output
            is_there = method == self.facts.calls_of(place[0])[place[1]]
            if is_there and not gaps[at].wrong_shape:
                chosen = part.region(place, right[at].shape)
                gaps += [] if chosen is None else [measure(right[at][chosen], wrong[at][chosen])]
        return gaps

    def observed(self, place: Place) -> Gap:
        """The worst of what `compare` gives for the device's own outputs."""
        parts = (it.gaps[place] for it in self.failing_parts if place in it.gaps)
        return worst([self.call(place).worst, *parts])

    @functools.cached_property
    def levels(self) -> dict[int, float]:
        """Each sample's lowest SQNR, of an output or of a part that no metric judges."""
        levels = {sample: gap.rank_db for sample, gap in self.gaps.items()}
        by_metric = {it.output for it in self.checks if it.kind == "metric"}
        for check in self.checks:
            if check.part and (check.problem or check.output not in by_metric):
                for (sample, _), gap in check.part.gaps.items():
                    levels[sample] = min(levels[sample], gap.rank_db)
        return levels

    @functools.cached_property
    def worst_first(self) -> list[int]:
        def rank(sample: int) -> float:
            tokens = [it.token for it in self.calls[sample] if it.token]
            return -mean_of(tokens).kl if tokens else self.levels[sample]

        return sorted(self.calls, key=rank)

    @functools.cached_property
    def failing_samples(self) -> list[int]:
        """Worst first. Of prompts, the one that goes wrong soonest."""
        wrong = {sample for sample, _ in self.problems}
        failing = [sample for sample in self.worst_first if sample in wrong]
        return sorted(failing, key=self.first_failing_calls) if self.tokens else failing

    def first_failing_calls(self, sample: int) -> list[int]:
        """Of each method that has one."""
        first: dict[str, int] = {}
        for turn, call in enumerate(self.calls[sample]):
            if (sample, turn) in self.problems:
                first.setdefault(call.method, turn)
        return [*first.values()]

    @functools.cached_property
    def is_excused(self) -> bool:
        """It passes with outputs that would not in dB, or with outputs that never vary."""
        is_lenient = any(it.kind in ("metric", "decision") for it in self.checks)
        is_off = self.overall.mismatches or self.overall.rank_db < self.limit_db
        return bool((is_lenient and is_off) or self.facts.constant_outputs) and not self.problems

    @property
    def inspected_samples(self) -> list[int]:
        """Those that are looked into, even if they pass, where the verdict does not rest on dB."""
        if self.tokens:
            return (self.failing_samples or self.worst_first)[:1]
        is_wanted = self.is_excused or self.facts.tap_samples
        samples = self.failing_samples or (self.worst_first if is_wanted else [])
        light = [it for it in samples if not self.facts.is_heavy(it)]
        return light[:_MOST_INSPECTED_SAMPLES] or samples[:1]

    @property
    def figure(self) -> float | None:
        """The one that a user weighs against size. It is the same as a cell's `figure`."""
        if self.scores:
            return min(self.scores, key=lambda it: not it.metric.has_limit).device
        if self.tokens:
            return self.tokens.kl
        level_db = min(self.levels.values())
        return min(self._shares, default=level_db if level_db > -math.inf else None)

    @property
    def figure_name(self) -> str | None:
        """None for SQNR."""
        if self.scores:
            return min(self.scores, key=lambda it: not it.metric.has_limit).name
        return "KL" if self.tokens else "agreement" if self._shares else None

    @property
    def is_joint(self) -> bool:
        """Something is judged over all samples together, so a few do not tell."""
        return bool(self.scores or self.tokens or self.agreements)

    @property
    def level_db(self) -> float:
        """Higher is better, and it moves smoothly where a metric moves in steps."""
        if self.tokens or self._shares:
            error = self.tokens.kl if self.tokens else (1 - fmean(self._shares)) ** 2
            return -10 * math.log10(min(max(error, 1e-20), 1e20))
        return fmean(max(level, -EXACT_DB) for level in self.levels.values())

    @property
    def _shares(self) -> list[float]:
        """Each output's agreement, if all of them are decisions."""
        shares = [it.share for it in self.agreements.values()]
        return shares if len(shares) == len(self.facts.output_names) else []
