"""What opgap asks of a device."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from opgap.artifacts.report import RanOn


@dataclass(frozen=True)
class Call:
    inputs: Sequence[Any]
    is_repeat: bool = False
    """It has run before, and now runs to be timed."""
    shape_of: Callable[[int], Sequence[int] | None] = lambda position: None
    """An output's right shape, by its place from the end, for a device that has only bytes."""


@dataclass(frozen=True)
class Execution:
    outputs: Sequence[Any]
    """Valid until the next execution is asked for."""
    seconds: float | None
    refusal: str | None = None
    """Why the device cannot take this call's sizes. There are then no outputs."""


class Device(Protocol):
    @property
    def ran_on(self) -> RanOn: ...

    @property
    def driver(self) -> str | None: ...

    def describe(self) -> str: ...

    def run(self, program: Path, calls: Iterable[Call], is_stateful: bool) -> Iterator[Execution]:
        """Runs each call. A stateful program starts afresh for each."""
