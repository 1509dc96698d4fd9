"""Finds the fewest items for which something holds, when each question costs a lowering."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from opgap.tasks.searches.deadline import OutOfTime

_LEAST_REPEATS = 3
_MANY, _OVERLAP = 100, 8


@dataclass(frozen=True)
class Subset:
    items: list[int]
    is_minimal: bool
    """If not, time ran out, and these are the fewest that are known to do."""


def one_of_each(items: Sequence[int], kinds: Mapping[int, str]) -> list[int]:
    """The first of each kind. None at all, unless they are far fewer than the items."""
    few = sorted({kinds[it]: it for it in reversed(items)}.values())
    return few if len(few) * _LEAST_REPEATS <= len(items) else []


def halves_if_many(items: Sequence[int]) -> list[Sequence[int]]:
    """To be tried side by side. They overlap, so that neighbours stay together in one."""
    middle = len(items) // 2
    if len(items) < _MANY:
        return [items]
    return [items[: middle + _OVERLAP], items[middle - _OVERLAP :]]


def smallest_subset(items: Sequence[int], holds: Callable[[list[int]], bool]) -> Subset | None:
    """About log n questions for one item that does alone. None if not even all of them do.

    `holds` may be asked the same again, so it should remember its answers.
    """
    best: list[int] | None = None

    def ask(subset: Sequence[int]) -> bool:
        nonlocal best
        if not holds(sorted(subset)):
            return False
        best = sorted(subset) if best is None or len(subset) < len(best) else best
        return True

    try:
        window = list(items)
        while len(window) > 1:
            half = len(window) // 2
            # The second half is taken on trust. Asking would double the cost of the usual case.
            window = window[:half] if ask(window[:half]) else window[half:]
        if not ask(window) and (best or ask(items)):
            _find_accomplices(list(best or items), ask)
    except OutOfTime:
        return Subset(best, is_minimal=False) if best else None
    return Subset(best, is_minimal=True) if best else None


def _find_accomplices(items: list[int], ask: Callable[[Sequence[int]], bool]) -> None:
    """The last item that is needed, then the others, which mostly come just before it."""
    count = shortest_prefix(items, ask)
    needed, nearest_first = [items[count - 1]], items[: count - 1][::-1]

    def with_needed(others: Sequence[int]) -> bool:
        return ask([*others, *needed])

    while nearest_first and not ask(needed):
        reach = 1
        while reach < len(nearest_first) and not with_needed(nearest_first[:reach]):
            reach *= 2
        count = shortest_prefix(nearest_first[:reach], with_needed, too_short=reach // 2)
        needed.append(nearest_first[count - 1])
        nearest_first = nearest_first[: count - 1]


def shortest_prefix(
    items: Sequence[int], holds: Callable[[Sequence[int]], bool], too_short: int = 0
) -> int:
    """Its length. All of the items are known to do."""
    return narrow(too_short, len(items), lambda count: holds(items[:count]))[1]


def narrow(
    too_few: int,
    enough: int,
    holds: Callable[[int], bool],
    middle: Callable[[int, int], int | None] = lambda low, high: (low + high) // 2,
) -> tuple[int, int]:
    """Brings the two together, until they are neighbours or `middle` gives no number to try."""
    while enough - too_few > 1 and (count := middle(too_few, enough)) is not None:
        count = min(max(count, too_few + 1), enough - 1)
        too_few, enough = (too_few, count) if holds(count) else (count, enough)
    return too_few, enough
