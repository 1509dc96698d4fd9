"""What passes between the pool and a worker."""

import copyreg
import io
import pickle
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import PosixPath


class Blame(Enum):
    """Whose fault a failure is, which decides whether another try can help."""

    JOB = auto()
    """The same job would fail the same way."""
    LIMIT = auto()
    """It ran out of time or memory, and so would any search for the cause."""
    SETTING = auto()
    """A user's model, samples, rule or device is at fault, and no operator."""
    OWN = auto()
    """opgap's own code has raised."""
    CHANCE = auto()
    """A lost connection, or a kill from outside. It may pass by itself."""
    MACHINE = auto()
    """A full disk or a cancelled run. Someone has to act first."""
    SET_UP = auto()
    """The machine lacks a backend's libraries, so the job says nothing about the model."""


@dataclass(frozen=True)
class Limits:
    seconds: float
    memory_bytes: int | None
    """None leaves it to the machine that runs the job."""


@dataclass(frozen=True)
class JobRequest:
    function: str
    """module:function"""
    arguments: bytes
    """Pickled, since only the worker may import what they need."""
    limits: Limits
    folder: str
    """A scratch folder, removed when the job ends."""
    working_folder: str
    environment: dict[str, str]
    import_path: list[str]


@dataclass(frozen=True)
class Reply:
    result: bytes | None = None
    """Pickled. None if the job failed."""
    failure: str = ""
    is_explained: bool = False
    """The failure is in opgap's own words, and the log would add nothing."""
    blame: Blame = Blame.JOB
    suspect: int | None = None
    """What the exception says that the job was working on."""
    traceback: str = ""
    output: str = ""
    peak_bytes: int = 0
    has_started: bool = True
    """If not, torch or ExecuTorch could not even be imported."""
    is_paused: bool = False
    """The job waits for a message, and will then reply again."""


INTERRUPTIBLE = "interruptible"
"""While this file is in a job's folder, the job is interrupted before it is killed."""
JOB, WARM_UP = b"j", b"w"
"""What the pool asks of the fork server."""
SHARED_VARIABLE = "OPGAP_SHARED_IMPORTS"
"""Names what the fork server imports before its first job, which is then a script."""
SINGLE_THREADED = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
"""A fork after threads have started can hang, and cells fill the cores."""


def dumps(value: object) -> bytes:
    """For another Python, maybe. 3.13 has paths in a module that the others lack."""
    pickler = pickle.Pickler(file := io.BytesIO())
    pickler.dispatch_table = {**copyreg.dispatch_table, PosixPath: lambda it: (_path, (str(it),))}
    pickler.dump(value)
    return file.getvalue()


def _path(text: str) -> PosixPath:
    return PosixPath(text)
