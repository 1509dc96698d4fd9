"""What the watched process has done so far. It is kept on disk, since the process may die."""

import fcntl
import pickle
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from opgap.configs.targets import FORWARD

_FILE = "journal.pickle"
JOURNAL = "journal"
"""A script's has this folder in that of its job."""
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

    @property
    def before_config(self) -> "RecordedSteps":
        """Without the last step, `to_executorch`."""
        return replace(self, config=None, others=tuple(it.before_config for it in self.others))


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
        return cls(folder, **(pickle.loads(file.read_bytes()) if file.exists() else {}))

    def save(self) -> None:
        """The flow may read it at any moment, and with another Python."""
        plain = {name: it for name, it in vars(self).items() if name not in ("folder", "describe")}
        (unsaved := self.folder / f"{uuid.uuid4().hex}.pickle").write_bytes(pickle.dumps(plain))
        unsaved.replace(self.folder / _FILE)

    def wait_for_recordings(self) -> None:
        """Forks make them, which may outlive the watched process."""
        for file in self.folder.glob(f"start-*/{LOCK}"):
            with file.open() as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)

    def folder_of(self, kind: Literal["start", "program"], number: int) -> Path:
        (folder := self.folder / f"{kind}-{number}").mkdir(exist_ok=True)
        return folder
