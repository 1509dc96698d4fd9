"""Pairs the operators of two versions of a model, whose handles may have shifted."""

import difflib
import re
from collections.abc import Callable, Hashable, Sequence

from opgap.artifacts.tables.rows import GapRow

_Key = Callable[[GapRow], Hashable]
_INDEX = re.compile(r"(?<![^.])\d+(?![^.])")


def match_operators(before: Sequence[GapRow], after: Sequence[GapRow]) -> dict[int, int]:
    """For each later handle that has a counterpart, the earlier handle."""
    earlier, later = (
        [*{row.debug_handle: row for row in rows}.values()] for rows in (before, after)
    )
    if _is_only_renamed(earlier, later):
        return {new.debug_handle: old.debug_handle for old, new in zip(earlier, later, strict=True)}
    pairs = _by_names(earlier, later)
    return pairs | _by_place(earlier, later, pairs)


def _is_only_renamed(earlier: list[GapRow], later: list[GapRow]) -> bool:
    """The operators are the same, and each name that both have is where it was."""
    if [*map(_by_operator, earlier)] != [*map(_by_operator, later)]:
        return False
    kept = {row.module for row in earlier} & {row.module for row in later}
    named = {module for module in kept if module and not _INDEX.search(module)}
    pairs = ((old.module, new.module) for old, new in zip(earlier, later, strict=True))
    moved = [pair for pair in pairs if pair[0] != pair[1]]
    has_new_names = not kept.issuperset(module for pair in moved for module in pair)
    return has_new_names and all(map(named.isdisjoint, moved))


def _by_names(earlier: list[GapRow], later: list[GapRow]) -> dict[int, int]:
    # A layer inserted into an nn.Sequential takes its neighbour's path and renumbers the rest.
    # Then only the order, and the line that made each layer, can be trusted.
    keys: list[_Key] = [_by_line, _by_kind]
    if not _renumbered(earlier, later):
        keys.insert(0, _by_path)
    pairs: dict[int, int] = {}
    for key in keys:
        taken = set(pairs.values())
        earlier = [row for row in earlier if row.debug_handle not in taken]
        later = [row for row in later if row.debug_handle not in pairs]
        pairs.update(
            (new.debug_handle, old.debug_handle) for old, new in _align(earlier, later, key)
        )
    return pairs


def _by_place(earlier: list[GapRow], later: list[GapRow], pairs: dict[int, int]) -> dict[int, int]:
    """What was renamed or moved follows the same operator as before."""
    follows: dict[int, int] = {}
    sides = []
    for rows, paired in ((earlier, {it: it for it in pairs.values()}), (later, pairs)):
        last = 0
        for row in rows:
            last = follows[id(row)] = paired.get(row.debug_handle, last)
        sides.append([row for row in rows if row.debug_handle not in paired])
    aligned = _align(sides[0], sides[1], lambda row: (follows[id(row)], _by_operator(row)))
    return {new.debug_handle: old.debug_handle for old, new in aligned}


def _by_operator(row: GapRow) -> Hashable:
    return row.method, row.op


def _by_path(row: GapRow) -> Hashable:
    return row.module, _by_line(row)


def _by_line(row: GapRow) -> Hashable:
    return _by_kind(row), row.source.partition(": ")[2]


def _by_kind(row: GapRow) -> Hashable:
    return _by_operator(row), unnumbered(row.module)


def unnumbered(module: str) -> str:
    return _INDEX.sub("#", module)


def _renumbered(earlier: list[GapRow], later: list[GapRow]) -> bool:
    """Whether some numbered path now holds something else."""

    def contents(rows: list[GapRow]) -> dict[str, list[Hashable]]:
        found: dict[str, list[Hashable]] = {}
        for row in rows:
            if _INDEX.search(row.module):
                found.setdefault(row.module, []).append(_by_line(row))
        return found

    old, new = contents(earlier), contents(later)
    return any(old[path] != new[path] for path in old.keys() & new.keys())


def _align(earlier: list[GapRow], later: list[GapRow], key: _Key) -> list[tuple[GapRow, GapRow]]:
    old, new = [key(row) for row in earlier], [key(row) for row in later]
    # Most edits are in one place, and difflib is slow on the many equal layers around it.
    shortest = min(len(old), len(new))
    head = next((i for i in range(shortest) if old[i] != new[i]), shortest)
    tail = next((i for i in range(shortest - head) if old[-1 - i] != new[-1 - i]), shortest - head)
    matcher = difflib.SequenceMatcher(
        None, old[head : len(old) - tail], new[head : len(new) - tail], autojunk=False
    )
    blocks = [(0, 0, head), (len(old) - tail, len(new) - tail, tail)]
    blocks += [(head + i, head + j, size) for i, j, size in matcher.get_matching_blocks()]
    return [(earlier[i + k], later[j + k]) for i, j, size in blocks for k in range(size)]
