"""What opgap asks of a device: a session on a program, in which to call its methods."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from opgap.artifacts.report.schema import RanOn
from opgap.configs.errors import Unavailable

if TYPE_CHECKING:
    from opgap.tasks.graphs.samples import Call


@dataclass(frozen=True)
class Hints:
    """What a device that starts a process for each call, and gets only bytes back, has to know."""

    executions: int = 1
    """Which repeat of the call this is, counted from 1. A new process has to make them all."""
    shape_of: Callable[[int], Sequence[int] | None] = lambda position: None
    """An output's right shape, by its place from the end."""
    earlier: Sequence["Call"] = ()
    """Of a program with state, the calls since the last reset."""
    later: Sequence["Call"] = ()
    """And those that are expected to follow."""


NO_HINTS = Hints()


@dataclass(frozen=True)
class Execution:
    outputs: Sequence[Any]
    """Valid until the session's next call."""
    seconds: float | None
    earlier_seconds: Sequence[float] = ()
    """Of the executions that a runner made before this one."""
    etdump: bytes = b""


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

    @property
    def keeps_state(self) -> bool:
        """If not, each call of a session starts afresh."""

    def describe(self) -> str: ...

    def open(self, program: Path, data: Path | None = None) -> Session:
        """`data` is the file of the program's external weights."""
