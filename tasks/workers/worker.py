"""The process that does one job."""

import contextlib
import errno
import faulthandler
import os
import pickle
import pkgutil
import resource
import sys
import tempfile
import traceback
from pathlib import Path
from typing import NoReturn

from opgap.artifacts.store import Store
from opgap.configs.errors import OpgapError
from opgap.tasks.workers.messages import Blame, Reply, Request

OUTPUT = "output.log"
STACK = "stack.log"
REPLY = "reply.pickle"
DRAFTS = "drafts.txt"
_LONGEST_MESSAGE = 1500
_PASSING_ERRNOS = (errno.EAGAIN, errno.EBUSY, errno.EIO, errno.EMFILE, errno.ENFILE, errno.ESTALE)
# HTTP clients define their own, unrelated to the built-in ones.
_PASSING_ERRORS = {"ConnectionError", "TimeoutError", "NetworkError", "TimeoutException"}


def work(request: Request) -> NoReturn:
    folder = Path(request.folder)
    try:
        _move_in(request, folder)
        (folder / REPLY).write_bytes(pickle.dumps(_attempt(request)))
        sys.stdout.flush()
        sys.stderr.flush()
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def _move_in(request: Request, folder: Path) -> None:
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
    os.environ.clear()
    os.environ.update(request.environment)
    os.chdir(request.working_folder)
    sys.path.extend(entry for entry in request.import_path if entry not in sys.path)
    tempfile.tempdir = str(folder)
    Store.draft_list = folder / DRAFTS


def _attempt(request: Request) -> Reply:
    try:
        function = pkgutil.resolve_name(request.function)
        return Reply(result=pickle.dumps(function(*pickle.loads(request.arguments))))
    except BaseException as error:
        causes = _causes(error)
        return Reply(
            failure=_describe(error, causes),
            is_explained=isinstance(error, OpgapError),
            blame=_blame(causes),
            traceback=traceback.format_exc(),
        )


def _causes(error: BaseException) -> list[BaseException]:
    causes = [error]
    while (cause := causes[-1].__cause__) and cause not in causes:
        causes.append(cause)
    return causes


def _describe(error: BaseException, causes: list[BaseException]) -> str:
    if isinstance(error, OpgapError):
        return str(error)
    if any(map(_is_disk_full, causes)):
        return f"The disk is full. Free some space, then try again. ({error})"
    # ExecuTorch wraps a pass's error in one that only names the pass.
    shown = dict.fromkeys((error, causes[-1]))
    return "\nCaused by ".join(
        f"{type(cause).__name__}: {_shorten(str(cause).strip())}" for cause in shown
    )


def _shorten(message: str) -> str:
    return message if len(message) <= _LONGEST_MESSAGE else f"{message[:_LONGEST_MESSAGE]} [...]"


def _blame(causes: list[BaseException]) -> Blame:
    if any(map(_is_disk_full, causes)):
        return Blame.MACHINE
    return Blame.CHANCE if any(map(_may_pass, causes)) else Blame.JOB


def _is_disk_full(error: BaseException) -> bool:
    # By its text, since torch and Arrow report it in exceptions of their own.
    return any(os.strerror(number) in str(error) for number in (errno.ENOSPC, errno.EDQUOT))


def _may_pass(error: BaseException) -> bool:
    if isinstance(error, OSError) and error.errno in _PASSING_ERRNOS:
        return True
    return any(kind.__name__ in _PASSING_ERRORS for kind in type(error).__mro__)
