"""Picks the likely suspects out of many, with a number of trials that does not grow."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

ItemT = TypeVar("ItemT")
_PIECES_PER_RUN = 4


def narrow_down(
    items: Sequence[ItemT],
    ranks: Callable[[Sequence[Sequence[ItemT]]], Iterable[Any]],
    most_trials: int,
) -> list[ItemT]:
    """Those to try alone, in their order. With those trials, it takes at most `most_trials`.

    Runs of neighbours are tried together, and the lowest in rank are split and tried again.
    """
    rounds = 1
    while most_trials // rounds * _PIECES_PER_RUN ** (rounds - 1) < len(items):
        rounds += 1
    width = max(most_trials // rounds, _PIECES_PER_RUN)
    runs = _split(range(len(items)), width)
    while any(len(run) > 1 for run in runs):
        found = dict(zip(runs, ranks([items[it.start : it.stop] for it in runs]), strict=True))
        runs.sort(key=found.__getitem__)
        runs = [piece for run in runs for piece in _split(run, _PIECES_PER_RUN)][:width]
    return [items[index] for index in sorted(run.start for run in runs)]


def _split(run: range, most_pieces: int) -> list[range]:
    size = max(math.ceil(len(run) / most_pieces), 1)
    return [run[start : start + size] for start in range(0, len(run), size)]
