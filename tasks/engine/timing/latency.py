"""Calls a program over and over, for its latency and its profile."""

import copy
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from opgap.artifacts.report.schema import Timing
from opgap.tasks.devices.base import Execution
from opgap.tasks.engine.running.on_device import OnDevice
from opgap.tasks.graphs.samples import Sample

_ENOUGH = ((300, 0.0), (12, 0.4), (4, 3.0), (1, 10.0))
"""It ends once each method has had so many calls, and so many seconds have passed."""
_PROFILED = ((15, 0.0), (5, 0.3), (2, 1.0), (1, 5.0))
_WARM_UP_SHARE = 5
ItemT = TypeVar("ItemT")


def time_calls(
    program: OnDevice, number: int, sample: Sample, executions: int
) -> dict[str, list[float]]:
    """By method, in milliseconds. Each process of a runner makes that many `executions`."""
    times: dict[str, list[float]] = defaultdict(list)
    start, methods = time.monotonic(), {call.method for call in sample}
    for method, execution in _calls(program, number, sample, executions):
        if execution.seconds is None:
            return {}
        times[method] += (1000 * it for it in (*execution.earlier_seconds, execution.seconds))
        if _has_enough([len(times[it]) for it in methods], start, _ENOUGH):
            break
    return {method: warmed_up(own) for method, own in times.items()}


def profile_calls(program: OnDevice, number: int, sample: Sample) -> dict[str, list[bytes]]:
    """By method, the ETDump of each call."""
    dumps: dict[str, list[bytes]] = defaultdict(list)
    start, methods = time.monotonic(), {call.method for call in sample}
    for method, execution in _calls(program, number, sample, 1):
        dumps[method].append(execution.etdump)
        if _has_enough([len(dumps[it]) for it in methods], start, _PROFILED):
            break
    return {method: warmed_up(own) for method, own in dumps.items()}


def warmed_up(calls: Sequence[ItemT]) -> list[ItemT]:
    """Without the first ones, which are mostly set-up."""
    return [*calls[max(len(calls) // _WARM_UP_SHARE, 1) :]] or [*calls]


def summarize(times: Mapping[str, Sequence[float]], **circumstances: Any) -> tuple[float, Timing]:
    """The median, and the spread, of one call of each method."""
    added = np.sum([np.percentile(own, [0, 25, 50, 75]) for own in times.values()], axis=0)
    fastest, low, median, high = np.round(added, 4).tolist()
    repeats = min(map(len, times.values()))
    return median, Timing(
        fastest_ms=fastest, low_ms=low, high_ms=high, repeats=repeats, **circumstances
    )


def _calls(
    program: OnDevice, number: int, sample: Sample, executions: int
) -> Iterator[tuple[str, Execution]]:
    while True:
        # A copy, since a program may write into its inputs.
        made = program.run(number, copy.deepcopy(sample), executions)
        yield from zip((call.method for call in sample), made, strict=True)


def _has_enough(counts: Sequence[int], start: float, ends: Sequence[tuple[int, float]]) -> bool:
    seconds = time.monotonic() - start
    return any(min(counts) >= calls and seconds >= least for calls, least in ends)
