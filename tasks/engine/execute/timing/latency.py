"""Calls a program over and over, for its latency and its profile."""

import copy
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from statistics import median
from typing import Any, TypeVar

import numpy as np

from opgap.artifacts.report.schema import Timing
from opgap.tasks.devices.base import Execution
from opgap.tasks.engine.execute.on_device import OnDevice
from opgap.tasks.graphs.samples import Sample, mapped

_TIMED = ((300, 0.0), (12, 0.6), (4, 3.0), (1, 10.0))
_PROFILED = ((60, 0.0), (6, 0.3), (2, 2.0), (1, 5.0))
_QUICK_MS, _QUICK_CALLS, _QUICK_PROFILES = 0.5, 50, 10
"""Fewer calls do for a program that is too quick to be called slower."""
_WARM_UP_SHARE, _STRETCHES, _SHORTEST_STRETCH = 5, 8, 5
ItemT = TypeVar("ItemT")


def time_calls(
    program: OnDevice, number: int, sample: Sample, executions: int
) -> dict[str, list[float]]:
    """By method, in milliseconds. Each process of a runner makes that many `executions`."""
    times: dict[str, list[float]] = defaultdict(list)
    for method, execution in _repeated(program, number, sample, executions, _TIMED, _QUICK_CALLS):
        if execution.seconds is None:
            return {}
        times[method] += (1000 * it for it in (*execution.earlier_seconds, execution.seconds))
    return {method: warmed_up(own) for method, own in times.items()}


def profile_calls(program: OnDevice, number: int, sample: Sample) -> dict[str, list[bytes]]:
    """By method, the ETDumps of a few calls."""
    dumps: dict[str, list[Execution]] = defaultdict(list)
    for method, execution in _repeated(program, number, sample, 1, _PROFILED, _QUICK_PROFILES):
        dumps[method].append(replace(execution, outputs=()))
    return {
        method: [it.etdump for it in _best_stretch(warmed_up(own), lambda it: it.seconds or 0)]
        for method, own in dumps.items()
    }


def warmed_up(calls: Sequence[ItemT]) -> list[ItemT]:
    """Without the first ones, which are mostly set-up."""
    return [*calls[max(len(calls) // _WARM_UP_SHARE, 1) :]] or [*calls]


def _best_stretch(calls: Sequence[ItemT], time_of: Callable[[ItemT], float]) -> Sequence[ItemT]:
    """The stretch with the lowest median. Prefect's server, for one, works in bursts."""
    count = min(max(len(calls) // _SHORTEST_STRETCH, 1), _STRETCHES)
    ends = [len(calls) * it // count for it in range(count + 1)]
    stretches = (calls[start:end] for start, end in pairwise(ends))
    return min(stretches, key=lambda stretch: median(map(time_of, stretch)))


def summarize(times: Mapping[str, Sequence[float]], **circumstances: Any) -> tuple[float, Timing]:
    """The latency of one call of each method, and its spread."""
    each = [
        (min(it), median(_best_stretch(it, float)), np.percentile(it, 90)) for it in times.values()
    ]
    fastest, latency, slow = (round(float(sum(it)), 4) for it in zip(*each, strict=True))
    repeats = min(map(len, times.values()))
    return latency, Timing(fastest_ms=fastest, p90_ms=slow, repeats=repeats, **circumstances)


def _repeated(
    program: OnDevice,
    number: int,
    sample: Sample,
    executions: int,
    ends: Sequence[tuple[int, float]],
    enough_if_quick: int,
) -> Iterator[tuple[str, Execution]]:
    """Until each method has had the calls of one of the `ends`, and its seconds have passed."""
    start, counts = time.monotonic(), {call.method: 0 for call in sample}
    while True:
        # A copy, since a program may write into its inputs.
        made = program.run(number, mapped(copy.deepcopy, sample), executions)
        for call, execution in zip(sample, made, strict=True):
            yield call.method, execution
            counts[call.method] += 1 + len(execution.earlier_seconds)
            fewest, seconds = min(counts.values()), time.monotonic() - start
            if fewest >= enough_if_quick and 1000 * (execution.seconds or 0) < _QUICK_MS:
                return
            if any(fewest >= calls and seconds >= least for calls, least in ends):
                return
