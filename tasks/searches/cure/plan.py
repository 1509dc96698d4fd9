"""What a search in PyTorch is asked, and what it proposes to lower."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from opgap.tasks.searches.cure.changes import Move


@dataclass(frozen=True)
class Goal:
    taken: tuple[Move, ...]
    """The cures of faults, which every candidate keeps."""
    fails: bool
    """On the backend, with only those."""
    samples: tuple[int, ...]
    max_bytes: int | None
    seconds: float
    threads: int
    may_guess: bool = True


@dataclass(frozen=True)
class Candidate:
    moves: tuple[Move, ...]
    size: int
    """An estimate, in bytes."""
    figure: float | None = None
    """What the cell is judged by. None if it was not simulated."""
    passes: bool = False
    level_db: float = 0.0
    by_sample: Mapping[int, float] = field(default_factory=dict)
    """Each one's SQNR."""
    is_guess: bool = False
    """It was tried before any search, which has still to be made if the backend refuses it."""


@dataclass(frozen=True)
class Proposal:
    to_lower: Sequence[Candidate]
    """The choice, and then what to fall back on."""
    simulated: Sequence[Candidate]
    notes: Sequence[str] = ()
