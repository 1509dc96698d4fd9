"""What the watched process has done so far. It is kept on disk, since the process may die."""

import fcntl
import pickle
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from opgap.configs.targets import FORWARD

_FILE = "journal.pickle"
CELL = "cell.pickle"
LOCK = "lock"
"""In the folder of a start, held for as long as that is being recorded."""


@dataclass(frozen=True)
class RecordedSteps:
    """The steps that led to an edge program, or to a finished one."""

    start: int
    """The number of the ATen program that they began with."""
    method: str = FORWARD
    calls: tuple[tuple[str, bytes, int], ...] = ()
    """Each one's function, its frozen arguments, and how many of the partitioners it takes."""
    partitioners: tuple[bytes, ...] = ()
    partitioner_classes: tuple[str, ...] = ()
    config: bytes | None = None
    quantizer: bytes | None = None
    convert: bytes | None = None
    loose_passes: tuple[str, ...] = ()
    no_replay: str | None = None
    warnings: tuple[str, ...] = ()
    others: tuple["RecordedSteps", ...] = ()
    """Those of the program's other methods."""

    @property
    def methods(self) -> tuple["RecordedSteps", ...]:
        return self, *self.others


@dataclass
class Journal:
    folder: Path
    describe: Callable[[Exception], str] = str
    finished: list[RecordedSteps] = field(default_factory=list)
    pending: RecordedSteps | None = None
    """With the step that is running, or that raised."""
    failure: str | None = None
    """What that step raised."""
    ending: str | None = None
    """What the user's code ended with, if it raised."""
    ends_in_a_watched_call: bool = False
    unfollowed: int = 0
    """How many programs were finished whose beginning is not known."""

    @classmethod
    def read(cls, folder: Path) -> "Journal":
        file = folder / _FILE
        return pickle.loads(file.read_bytes()) if file.exists() else cls(folder)

    def save(self) -> None:
        (self.folder / _FILE).write_bytes(pickle.dumps(self))

    def wait_for_recordings(self) -> None:
        """Forks make them, which may outlive the watched process."""
        for file in self.folder.glob(f"start-*/{LOCK}"):
            with file.open() as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)

    def folder_of(self, kind: Literal["start", "program"], number: int) -> Path:
        (folder := self.folder / f"{kind}-{number}").mkdir(exist_ok=True)
        return folder
