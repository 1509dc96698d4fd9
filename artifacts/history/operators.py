"""Names the operators behind a change."""

import itertools
import math
from collections.abc import Iterator, Sequence

from opgap.artifacts.history.matching import match_operators, unnumbered
from opgap.artifacts.report.schema import CellReport, ChangeKind, MovedOperator
from opgap.artifacts.report.wording import decibels
from opgap.artifacts.tables.rows import GapRow

_MOST_NAMED = 3


class OperatorHistory:
    """The operators of two cells, paired."""

    def __init__(self, before: Sequence[GapRow], after: Sequence[GapRow]) -> None:
        self._before, self._after = _by_handle(before), _by_handle(after)
        self._earlier = match_operators(before, after)
        self._later = {old: new for new, old in self._earlier.items()}

    def moved(
        self, before: CellReport, after: CellReport, kinds: Sequence[ChangeKind], margin_db: float
    ) -> list[MovedOperator]:
        named: list[MovedOperator] = []
        if after.error:
            # With no culprit and nothing measured, the best lead is what the edit brought in.
            return _crashing(after, self._after, "it fails") * bool(kinds) or self._added()
        if before.error and kinds:
            named += _crashing(before, self._before, "it no longer fails")
        if "newly_failing" in kinds or "worse" in kinds:
            culprits = [*self._new_culprits(before, after, margin_db)][:_MOST_NAMED]
            named += culprits or self._shifted(margin_db, -1) or self._steepest_fall()
        if ("fixed" in kinds or "better" in kinds) and not before.error:
            cleared = [*self._cleared_culprits(before, after)][:_MOST_NAMED]
            named += cleared or self._shifted(margin_db, 1)
        if "less_delegated" in kinds:
            named += [*self._left_on_the_cpu()][:_MOST_NAMED]
        if not named and ("slower" in kinds or "larger" in kinds):
            return self._added()
        return named

    def renamed(self) -> list[tuple[str, str]]:
        """Without the ends that both paths share. An insertion that renumbers renames nothing."""
        paths = ((self._before[old], self._after[new]) for new, old in self._earlier.items())
        is_whole = len(self._earlier) == len(self._before) == len(self._after)
        key = str if is_whole else unnumbered
        pairs = ((a.module, b.module) for a, b in paths if key(a.module) != key(b.module))
        return [*dict.fromkeys(itertools.starmap(_without_common_end, pairs))]

    def _added(self) -> list[MovedOperator]:
        added = [row for handle, row in self._after.items() if handle not in self._earlier]
        added.sort(key=lambda row: not row.is_compute)
        return [_moved([row], "a new operator") for row in added[:_MOST_NAMED]]

    def edits(self) -> str:
        """As in '1 operator(s) added, 0 removed'."""
        added = sum(
            row.is_compute for handle, row in self._after.items() if handle not in self._earlier
        )
        removed = sum(
            row.is_compute for handle, row in self._before.items() if handle not in self._later
        )
        if not (added or removed):
            return "names" if self.renamed() else "arguments, shapes or order"
        return f"{added} operator(s) added, {removed} removed"

    def _new_culprits(
        self, before: CellReport, after: CellReport, margin_db: float
    ) -> Iterator[MovedOperator]:
        blamed = {
            handle: culprit for culprit in before.culprits[::-1] for handle in culprit.handles
        }
        for culprit in (it for it in after.culprits if it.handles):
            last = culprit.handles[-1]
            earlier = blamed.get(self._earlier.get(last, 0))
            if (
                earlier
                and _rank(earlier.effect_sqnr_db) - _rank(culprit.effect_sqnr_db) <= margin_db
            ):
                continue
            history = self._own_error_text(last, culprit.handles)
            rows = [self._after[handle] for handle in culprit.handles]
            yield _moved(rows, f"now a culprit ({culprit.cause}); {history}")

    def _cleared_culprits(self, before: CellReport, after: CellReport) -> Iterator[MovedOperator]:
        blamed = {handle for culprit in after.culprits for handle in culprit.handles}
        for culprit in (it for it in before.culprits if it.handles):
            later = [self._later[handle] for handle in culprit.handles if handle in self._later]
            if len(later) < len(culprit.handles):
                then = _error_text(_own_error(self._before, culprit.handles[-1]))
                rows = [self._before[handle] for handle in culprit.handles]
                yield _moved(rows, f"the culprit was removed; its own error was {then}")
            elif blamed.isdisjoint(later):
                what = f"no longer a culprit; {self._own_error_text(later[-1])}"
                yield _moved([self._after[handle] for handle in later], what)

    def _shifted(self, margin_db: float, direction: int) -> list[MovedOperator]:
        """The operators whose own error moved one way, the largest error first."""
        shifted = []
        for handle, row in self._after.items():
            if row.status != "measured":
                continue
            now = _own_error(self._after, handle)
            earlier = self._earlier.get(handle)
            then = math.inf if earlier is None else _own_error(self._before, earlier)
            if (
                (now - then) * direction > margin_db
                and (self._group(handle)[0].is_compute or row.beyond_rounding)
                and min(now, then) < 200
            ):
                shifted.append((min(now, then), handle))
        return [
            _moved(self._group(handle), self._own_error_text(handle))
            for _, handle in sorted(shifted)[:_MOST_NAMED]
        ]

    def _steepest_fall(self) -> list[MovedOperator]:
        """No operator's own error moved by much. This is where most of the difference arises."""
        pairs = [
            (old, new)
            for handle, new in self._after.items()
            if (old := self._before.get(self._earlier.get(handle, 0)))
            if None not in (old.accumulated_sqnr_db, new.accumulated_sqnr_db)
        ]
        falls = [
            _rank(old.accumulated_sqnr_db) - _rank(new.accumulated_sqnr_db) for old, new in pairs
        ]
        reached = itertools.accumulate(falls, max, initial=0.0)
        steps = [fall - before for fall, before in zip(falls, reached, strict=False)]
        if max(steps, default=0) <= 0:
            return []
        first = last = steps.index(max(steps))
        # An outlier raises a tensor's noise and its signal alike, so the loss shows only later.
        while first and _noise_rise_db(*pairs[first - 1]) >= steps[last] / 2:
            first -= 1
        (old, new), origin = pairs[last], pairs[first][1].debug_handle
        then, now = (_error_text(_rank(it.accumulated_sqnr_db)) for it in (old, new))
        what = f"the error up to here went from {then} to {now}, its steepest fall"
        if first != last:
            what = (
                f"the noise in its output grew by {_noise_rise_db(*pairs[first]):.1f} dB, and so"
                f" the error at handle {new.debug_handle} went from {then} to {now}"
            )
        return [_moved(self._group(origin), f"{what}; {self._own_error_text(origin)}")]

    def _group(self, last: int) -> list[GapRow]:
        """As a culprit lists it."""
        rows = [it for it in self._after.values() if last in (it.group_handle, it.debug_handle)]
        return [row for row in rows if row.is_compute or row.writes] or [self._after[last]]

    def _left_on_the_cpu(self) -> Iterator[MovedOperator]:
        for handle, row in self._after.items():
            if row.is_compute and not row.delegated:
                if handle not in self._earlier:
                    yield _moved([row], "a new operator, which is not delegated")
                elif self._before[self._earlier[handle]].delegated:
                    yield _moved([row], "no longer delegated")

    def _own_error_text(self, handle: int, group: Sequence[int] = ()) -> str:
        now = _error_text(_own_error(self._after, handle))
        if any(it not in self._earlier for it in (handle, *group)):
            return f"a new operator, whose own error is {now}"
        then = _own_error(self._before, self._earlier[handle])
        if then == math.inf:
            return f"its own error is {now}. It was not measured before, so it may not have moved"
        return f"its own error went from {_error_text(then)} to {now}"


def _without_common_end(old: str, new: str) -> tuple[str, str]:
    """'stem.0' and 'body.first.0' give 'stem' and 'body.first'."""
    one, other = old.split("."), new.split(".")
    while min(len(one), len(other)) > 1 and one[-1] == other[-1]:
        del one[-1], other[-1]
    return ".".join(one) or "(root)", ".".join(other) or "(root)"


def _by_handle(rows: Sequence[GapRow]) -> dict[int, GapRow]:
    """Of an operator's outputs, the one with the largest error."""
    worst: dict[int, GapRow] = {}
    for row in rows:
        worst[row.debug_handle] = min(
            worst.get(row.debug_handle, row), row, key=lambda output: output.own_sqnr_db
        )
    return worst


def _own_error(rows: dict[int, GapRow], handle: int) -> float:
    """In dB, for the operator's group. Infinite if it was not measured."""
    return rows[rows[handle].group_handle or handle].own_sqnr_db


def _noise_rise_db(old: GapRow, new: GapRow) -> float:
    then, now = old.accumulated_mse, new.accumulated_mse
    return 10 * math.log10(now / then) if then and now and math.isfinite(then + now) else 0.0


def _rank(sqnr_db: float | None) -> float:
    return -1000.0 if sqnr_db is None else sqnr_db


def _error_text(sqnr_db: float) -> str:
    if sqnr_db == math.inf:
        return "unmeasured"
    return (
        "NaN or Inf" if sqnr_db < -200 else "none" if sqnr_db >= 200 else f"{decibels(sqnr_db)} dB"
    )


def _crashing(cell: CellReport, rows: dict[int, GapRow], what: str) -> list[MovedOperator]:
    located = [it for it in cell.culprits if it.handles][:_MOST_NAMED]
    return [_moved([rows[handle] for handle in it.handles], what) for it in located]


def _moved(rows: Sequence[GapRow], what: str) -> MovedOperator:
    return MovedOperator(
        handles=tuple(row.debug_handle for row in rows),
        ops=tuple(row.op for row in rows),
        modules=tuple(dict.fromkeys(row.module for row in rows)),
        source=rows[0].source,
        what=what,
    )
