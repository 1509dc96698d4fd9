"""What opgap asks of a device."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from opgap.artifacts.report import RanOn


@dataclass(frozen=True)
class Execution:
    outputs: Sequence[Any]
    """Valid until the next execution is asked for."""
    seconds: float


class Device(Protocol):
    @property
    def ran_on(self) -> RanOn: ...

    def describe(self) -> str: ...

    def run(
        self, program: Path, samples: Iterable[Sequence[Any]], is_stateful: bool
    ) -> Iterator[Execution]:
        """Runs each sample. A stateful program starts afresh for each."""
