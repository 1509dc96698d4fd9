"""The process that does one job."""

import contextlib
import faulthandler
import importlib
import io
import os
import pickle
import pkgutil
import resource
import sys
import tempfile
import traceback
from collections.abc import Iterator
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn

from opgap.artifacts.store.local import Store
from opgap.configs.errors import OpgapError
from opgap.tasks.compat.shortcuts.switch import shortcuts
from opgap.tasks.workers.failures import blame_for, describe
from opgap.tasks.workers.messages import INTERRUPTIBLE, JobRequest, Reply, dumps

OUTPUT = "output.log"
STACK = "stack.log"
REPLY = "reply.pickle"
DRAFTS = "drafts.txt"

_INHERITED = frozenset(os.environ)

_supervisor: Connection
_imported_variables: dict[str, str] = {}
_lent_path: list[str] = []
_failure_to_start: Exception | None = None
_has_torch = False


def prepare(warm_up: str) -> None:
    """Does the imports that every job needs. If they fail, each job says so."""
    global _failure_to_start, _has_torch
    try:
        if warm_up:
            importlib.import_module(warm_up).import_jobs()
            _has_torch = True
    except Exception as error:
        _failure_to_start = error


def work(request: JobRequest, supervisor: Connection) -> NoReturn:
    global _supervisor
    _supervisor, folder = supervisor, Path(request.folder)
    try:
        _move_in(request, folder)
        # Exiting inside the block spares the work of undoing it.
        with shortcuts() if _has_torch else contextlib.nullcontext():
            (folder / REPLY).write_bytes(dumps(_attempt(request)))
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(0)
    except BaseException:
        traceback.print_exc()
        os._exit(1)


def pause(result: object) -> "partial[Any]":
    """Gives the waiting task a result, and returns the job that this worker is given next."""
    _supervisor.send_bytes(dumps(result))
    return _job(*_supervisor.recv())


@contextlib.contextmanager
def asking_for_an_interrupt() -> Iterator[None]:
    """If the job is stopped meanwhile, its processes get SIGINT and some seconds to end."""
    (mark := Path(tempfile.gettempdir(), INTERRUPTIBLE)).touch()
    try:
        yield
    finally:
        mark.unlink(missing_ok=True)


def is_bare() -> bool:
    """It was forked before the imports and patches that other jobs need."""
    return not (_has_torch or _failure_to_start)


def move_out(environment: dict[str, str], folder: Path) -> None:
    """Makes a bare worker's fork like a process that was started in that folder."""
    _supervisor.close()
    _enter(environment, folder)
    sys.path[:] = [it for it in sys.path if it not in _lent_path]
    tempfile.tempdir = None
    # As under `python -u`, or a crash would lose what was printed last.
    for number, name in enumerate(("stdout", "stderr"), 1):
        known, raw = getattr(sys, name), io.FileIO(number, "w", closefd=False)
        stream = io.TextIOWrapper(raw, known.encoding, known.errors, write_through=True)
        vars(sys).update({name: stream, f"__{name}__": stream})


def _job(function: str, arguments: bytes) -> "partial[Any]":
    return partial(pkgutil.resolve_name(function), *pickle.loads(arguments))


def _move_in(request: JobRequest, folder: Path) -> None:
    os.setpgid(0, 0)
    output = os.open(folder / OUTPUT, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(output, 1)
    os.dup2(output, 2)
    # A crash loses whatever is still buffered.
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    faulthandler.enable(os.open(folder / STACK, os.O_WRONLY | os.O_CREAT), all_threads=False)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(OSError):
        # If memory runs out, Linux should kill this process and not the flow's.
        Path("/proc/self/oom_score_adj").write_text("1000")
    # What the imports have set, such as where OpenVINO is, they will not set again.
    _imported_variables.update((it, os.environ[it]) for it in os.environ.keys() - _INHERITED)
    _enter(request.environment, request.working_folder)
    _lent_path.extend(entry for entry in request.import_path if entry not in sys.path)
    sys.path += _lent_path
    tempfile.tempdir = str(folder)
    Store.draft_list = folder / DRAFTS


def _enter(environment: dict[str, str], folder: str | Path) -> None:
    os.environ.clear()
    os.environ.update(_imported_variables | environment)
    os.chdir(folder)


def _attempt(request: JobRequest) -> Reply:
    if cause := _failure_to_start:
        trace = "".join(traceback.format_exception(cause))
        return Reply(failure=describe(cause), traceback=trace, has_started=False)
    try:
        return Reply(result=dumps(_job(request.function, request.arguments)()))
    except BaseException as error:
        return Reply(
            failure=describe(error),
            is_explained=isinstance(error, OpgapError) and error.is_explained,
            blame=blame_for(error),
            suspect=getattr(error, "opgap_suspect", None),
            traceback=traceback.format_exc(),
        )


if __name__ == "__main__":
    # Jobs pause through this module's other copy.
    from opgap.tasks.workers import worker

    worker.prepare(sys.argv[1])
    worker.work(pickle.loads(Path(sys.argv[3]).read_bytes()), Connection(int(sys.argv[2])))
