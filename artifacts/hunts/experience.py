"""What hunts have tried on one target in one release, and how it went."""

from collections import Counter, defaultdict
from typing import Literal

from pydantic import Field

from opgap.artifacts.formats import FORMAT, Record

Outcome = Literal["right", "wrong", "crash", "unsupported"]


class Support(Record):
    """How often a graph had this operator. A failure counts only for those that it needs."""

    op: str
    dtype: str
    layout: str
    delegated: int = 0
    right: int = 0
    wrong: int = 0
    crash: int = 0
    unsupported: int = 0


class Experience(Record):
    format: int = FORMAT
    passed: Counter[str] = Field(default_factory=Counter)
    """By trait, such as 'conv2d.default rank=4'."""
    failed: Counter[str] = Field(default_factory=Counter)
    placed: Counter[str] = Field(default_factory=Counter)
    """By core operator, how often it was lowered in float."""
    delegated: Counter[str] = Field(default_factory=Counter)
    outcomes: Counter[str] = Field(default_factory=Counter)
    """By operator, dtype, layout and one of `Support`'s counts, with spaces between them."""

    def add(self, other: "Experience") -> None:
        for name, counts in other:
            if isinstance(counts, Counter):
                getattr(self, name).update(counts)

    def support(self) -> list[Support]:
        rows = defaultdict[tuple[str, ...], dict[str, int]](dict)
        for key, count in sorted(self.outcomes.items()):
            *kind, outcome = key.split()
            rows[tuple(kind)][outcome] = count
        return [
            Support(op=op, dtype=dtype, layout=layout, **it)
            for (op, dtype, layout), it in rows.items()
        ]
