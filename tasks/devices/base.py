"""What opgap asks of a device: a session on a program, in which to call its methods."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from opgap.artifacts.report.schema import RanOn
from opgap.configs.errors import Unavailable


@dataclass(frozen=True)
class Hints:
    """What a device that starts a process for each call, and gets only bytes back, has to know."""

    executions: int = 1
    """It may run the call this many times, to time it."""
    shape_of: Callable[[int], Sequence[int] | None] = lambda position: None
    """An output's right shape, by its place from the end."""


NO_HINTS = Hints()


@dataclass(frozen=True)
class Execution:
    outputs: Sequence[Any]
    """Valid until the session's next call."""
    seconds: float | None


class Refused(Unavailable):
    """The device cannot make this call, though it may make others."""


class Session(Protocol):
    """A loaded program. Its mutable buffers carry over from one call to the next."""

    def call(self, method: str, inputs: Sequence[Any], hints: Hints = NO_HINTS) -> Execution: ...

    def reset(self) -> None:
        """Puts the state back as it was loaded."""


class Device(Protocol):
    ran_on: RanOn
    driver: str | None
    keeps_state: bool
    """If not, each call of a session starts afresh."""

    def describe(self) -> str: ...

    def open(self, program: Path, data: Path | None = None) -> Session:
        """`data` is the file of the program's external weights."""
