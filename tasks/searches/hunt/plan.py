"""What a hunt's jobs are given, and what they hand back. None of it needs torch."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from opgap.artifacts.hunts.experience import Experience
from opgap.artifacts.hunts.findings import Cause
from opgap.artifacts.store.searches import ScriptRun


@dataclass(frozen=True)
class Round:
    seed: str
    seconds: float
    catalog: str
    """Its file in the store."""
    experience: Experience
    known: Sequence[Cause]
    is_first: bool
    """Of its target. It tries one whole batch, however slow the machine is."""


@dataclass(frozen=True)
class Lead:
    """A reduced failure that no script has confirmed yet."""

    cause: Cause
    graph: bytes
    evidence: str = ""
    """For its pass."""


@dataclass
class Catch:
    experience: Experience = field(default_factory=Experience)
    leads: list[Lead] = field(default_factory=list)
    met: list[Cause] = field(default_factory=list)
    """Each time that a cause came up again."""
    counts: Counter[str] = field(default_factory=Counter)
    """Of graphs, lowerings, and unexplained failures."""


@dataclass(frozen=True)
class Checked:
    ran_on: str
    fails: Mapping[str, bool]
    """By a finding's id. It lacks those whose graph this release of torch cannot export."""


@dataclass(frozen=True)
class Script:
    files: Mapping[str, bytes]
    ran: ScriptRun
    limit_db: float
    operators: Sequence[str]
