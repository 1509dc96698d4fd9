"""Calls a program over and over, for its latency and its profile."""

import copy
import itertools
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import median, median_high
from typing import Any, TypeVar

import numpy as np

from opgap.artifacts.report.costs import adds_up
from opgap.artifacts.report.schema import Timing
from opgap.tasks.devices.base import Execution
from opgap.tasks.engine.execute.on_device import OnDevice
from opgap.tasks.graphs.samples import Sample, mapped

_TIMED = ((300, 0.0), (12, 0.6), (4, 3.0), (1, 10.0))
_QUICK_MS, _QUICK_CALLS = 0.5, 50
"""Fewer calls do for a program that is too quick to be called slower."""
_STEADY_CALLS, _STEADY_SECONDS, _STEADY_WITHIN = 20, 0.2, 1.05
"""And for one whose times agree."""
_WARM_UP_SHARE, _STRETCHES, _SHORTEST_STRETCH = 5, 8, 5
_CALLS_PER_PROFILE, _PROFILES_USED, _SLOW_SECONDS = 8, 5, 2.0
ItemT = TypeVar("ItemT")


@dataclass
class Timings:
    """By method."""

    times: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    """In milliseconds."""
    profiles: dict[str, list[Execution]] = field(default_factory=lambda: defaultdict(list))

    def typical_dumps(self, method: str) -> list[bytes]:
        """Of the calls that took about as long as its latency. Others met a busy machine."""
        latency, own = latency_of(self.times[method]), self.profiles[method]
        nearest = sorted(own, key=lambda it: abs(1000 * (it.seconds or 0) - latency))
        alike = [it for it in nearest if adds_up(1000 * (it.seconds or 0), latency)]
        return [it.etdump for it in (alike[:_PROFILES_USED] or nearest[:1]) if it.etdump]


def time_calls(
    program: OnDevice, profiled: OnDevice | None, number: int, sample: Sample, executions: int
) -> Timings:
    """Each process of a runner makes that many `executions`.

    A profile costs time, so it has calls of its own. They take turns with the timed ones.
    """
    found, start = Timings(), time.monotonic()

    def once(own: OnDevice) -> Iterator[tuple[str, Execution]]:
        # A copy, since a program may write into its inputs.
        made = own.run(number, mapped(copy.deepcopy, sample), executions)
        return zip((call.method for call in sample), made, strict=True)

    for turn in itertools.count(1):
        began, is_last = time.monotonic(), False
        for method, execution in once(program):
            if execution.seconds is None:
                return Timings()
            each = *execution.earlier_seconds, execution.seconds
            found.times[method] += (1000 * it for it in each)
            series = [found.times[name] for name in {call.method for call in sample}]
            if is_last := _is_enough(series, time.monotonic() - start, execution.seconds):
                break
        if profiled and (is_last or turn % _CALLS_PER_PROFILE == 0):
            # The first finds its weights out of the caches.
            rounds = range(1 if time.monotonic() - began > _SLOW_SECONDS else 2)
            try:
                for method, execution in itertools.chain(*(once(profiled) for _ in rounds)):
                    found.profiles[method].append(replace(execution, outputs=()))
            except RuntimeError as error:
                print(f"The runtime could not profile it: {error}")
                found.profiles, profiled = {}, None
        if is_last:
            break
    return replace(found, times={method: warmed_up(it) for method, it in found.times.items()})


def _is_enough(series: Sequence[Sequence[float]], seconds: float, last_seconds: float) -> bool:
    calls = min(map(len, series))
    if calls >= _STEADY_CALLS and seconds >= _STEADY_SECONDS and all(map(_is_steady, series)):
        return True
    is_quick = calls >= _QUICK_CALLS and 1000 * last_seconds < _QUICK_MS
    return is_quick or any(calls >= enough and seconds >= least for enough, least in _TIMED)


def _is_steady(times: Sequence[float]) -> bool:
    """Most stretches confirm the latency."""
    medians = _stretch_medians(warmed_up(times))
    return median_high(medians) <= _STEADY_WITHIN * min(medians)


def warmed_up(calls: Sequence[ItemT]) -> list[ItemT]:
    """Without the first ones, which are mostly set-up."""
    return [*calls[max(len(calls) // _WARM_UP_SHARE, 1) :]] or [*calls]


def latency_of(times: Sequence[float]) -> float:
    """The lowest median of a stretch of calls. Prefect's server, for one, works in bursts."""
    return min(_stretch_medians(times))


def _stretch_medians(times: Sequence[float]) -> list[float]:
    count = min(max(len(times) // _SHORTEST_STRETCH, 1), _STRETCHES)
    ends = [len(times) * it // count for it in range(count + 1)]
    return [median(times[start:end]) for start, end in itertools.pairwise(ends)]


def summarize(times: Mapping[str, Sequence[float]], **circumstances: Any) -> tuple[float, Timing]:
    """The latency of one call of each method, and its spread."""
    each = [(min(it), latency_of(it), np.percentile(it, 90)) for it in times.values()]
    fastest, latency, slow = (round(float(sum(it)), 4) for it in zip(*each, strict=True))
    repeats = min(map(len, times.values()))
    return latency, Timing(fastest_ms=fastest, p90_ms=slow, repeats=repeats, **circumstances)
