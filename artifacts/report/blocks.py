"""What a result is told in. The terminal, Markdown, HTML and JUnit only render these."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

Tone = Literal["", "good", "known", "bad", "idle", "quiet", "warning", "strong", "code", "verbatim"]
"""The last two are never wrapped, so that they can be copied."""


@dataclass(frozen=True)
class Text:
    text: str
    tone: Tone = ""
    label: str = ""


@dataclass(frozen=True)
class Listing:
    title: str
    headings: Sequence[str]
    """One may start with a mark: '>' for numbers, '=' for text that is never folded, or '<'."""
    rows: Sequence[Sequence[str | Text]]
    left_out: int = 0
    """Further rows."""

    def first(self, most: int | None) -> "Listing":
        rows = self.rows[:most]
        return replace(self, rows=rows, left_out=len(self.rows) - len(rows))

    @property
    def heading(self) -> str:
        shown = f"{len(self.rows)} of {len(self.rows) + self.left_out}"
        return f"{self.title} ({shown})" if self.left_out else self.title

    @property
    def names(self) -> list[str]:
        return [re.sub("^[<=>]", "", it) for it in self.headings]


@dataclass(frozen=True)
class Bullet:
    """One of several alike: a culprit, a change or a fallback."""

    title: str
    rest: Text
    lines: Sequence[Text]
    rank: int | None = None


@dataclass(frozen=True)
class Section:
    title: str
    parts: Sequence["Block"]
    status: Text | None = None
    reason: str = ""
    """Why it has that status."""


Block = Text | Listing | Bullet | Section


def toned(row: Iterable[str], tone: Tone) -> list[Text]:
    return [Text(it, tone) for it in row]


def the_rest(items: Sequence[object], most: int | None, where: str = "") -> list[Text]:
    """A list that is cut says so."""
    count = len(items[most:]) if most else 0
    return [Text(f"and {count} more{where}", "quiet")] * bool(count)
