"""Names a measured row for all that its figures cover."""

from collections.abc import Iterable

from opgap.artifacts.report.wording import listed, operator_name
from opgap.artifacts.tables.rows import GapRow

_MOST_NAMED = 4


class Groups:
    def __init__(self, rows: Iterable[GapRow]) -> None:
        self._computing = {it.debug_handle: it for it in rows if it.is_compute}

    def members(self, row: GapRow) -> list[GapRow]:
        """The operators that compute what it measures. Without any, the row itself."""
        own = [self._computing[it] for it in sorted(row.handles) if it in self._computing]
        return own if own and row.status == "measured" and not row.writes else [row]

    def name(self, row: GapRow) -> str:
        """As in 'conv2d + relu'."""
        return listed([*map(operator_name, self.members(row))], " + ", _MOST_NAMED)

    def module(self, row: GapRow) -> str:
        """As in 'layer1.0.conv1, act1'."""
        first, *others = dict.fromkeys(it.module for it in self.members(row))
        parent = first.removesuffix(first.rpartition(".")[2])
        return listed([first, *(it.removeprefix(parent) for it in others if it)], ", ", _MOST_NAMED)
