"""Puts an exception into words, and says whose it is."""

import errno
import os
import re
import sys
import traceback
from importlib import metadata
from types import ModuleType

from opgap.configs.errors import OpgapError, SettingError, Unavailable
from opgap.tasks.compat.shortcuts.switch import NEWEST_RELEASE, release
from opgap.tasks.engine.model.errors import AT, InputError, ModelError
from opgap.tasks.workers.messages import Blame
from opgap.tasks.workers.survey import LIBRARIES

DISK_FULL = "The disk is full. Free some space, as with 'opgap gc', then 'opgap rerun'."
_LONGEST_MESSAGE = 1500
_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_PLUMBING = {*sys.stdlib_module_names, "networkx", "numpy", "pyarrow", "pydantic"}
_LOOKUPS = ("__getattr__", "__getattribute__", "__getitem__")
_CALL_NATIVE_CODE = ("opgap.tasks.backends", "opgap.tasks.devices", "opgap.tasks.compat")
_OTHER_PARAMETERS = re.compile(r"unexpected keyword argument|(positional|keyword-only) argument")
_PASSING_ERRNOS = (errno.EAGAIN, errno.EBUSY, errno.EIO, errno.EMFILE, errno.ENFILE, errno.ESTALE)
# By name, as HTTP clients define their own, unrelated to the built-in ones.
_PASSING_ERRORS = {"ConnectionError", "TimeoutError", "NetworkError", "TimeoutException"}
# Arrow reports every S3 failure as a plain OSError.
_PASSING_S3_ERRORS = ("NETWORK_CONNECTION", "SLOW_DOWN", "SERVICE_UNAVAILABLE", "INTERNAL_FAILURE")


def describe(error: BaseException) -> str:
    causes = _causes(error)
    lines = [it for it in getattr(error, "__notes__", ()) if it.startswith(AT)]
    if _is_disk_full(error):
        return f"{DISK_FULL} ({_shorten(str(error))})"
    if isinstance(error, OpgapError):
        return "\n".join([str(error), *lines])
    if _is_lacking_in_this_release(causes[-1]):
        return (
            f"opgap cannot do this on ExecuTorch {metadata.version('executorch')} with torch"
            f" {metadata.version('torch')}: {str(causes[-1]).partition(' (/')[0].rstrip('.')}."
            " 'opgap doctor' says what works there."
        )
    # ExecuTorch wraps a pass's error in one that only names the pass.
    shown = [error] if causes[-1] is error else [error, causes[-1]]
    said = (f"{type(cause).__name__}: {_shorten(str(cause).strip())}" for cause in shown)
    return "\n".join(["\nCaused by ".join(said), *lines])


def blame_for(error: BaseException) -> Blame:
    causes = _causes(error)
    if isinstance(known := getattr(error, "blame", None), Blame):
        return known
    if isinstance(error, Unavailable) or _is_lacking_in_this_release(causes[-1]):
        return Blame.SET_UP
    if _is_disk_full(error):
        return Blame.MACHINE
    if isinstance(error, SettingError):
        return Blame.SETTING
    if any(map(_may_pass, causes)):
        return Blame.CHANCE
    if isinstance(error, ModelError | InputError):
        return Blame.SETTING
    if isinstance(causes[-1], MemoryError):
        return Blame.LIMIT
    if not _is_raised_by_opgap(causes[-1]):
        return Blame.JOB
    return Blame.MACHINE if isinstance(causes[-1], OSError) else Blame.OWN


def tells_of_a_full_disk(text: str) -> bool:
    # By its text, since torch, Arrow and compilers each report it in a way of their own.
    return any(os.strerror(number) in text for number in _FULL_ERRNOS)


def _is_lacking_in_this_release(error: BaseException) -> bool:
    """An adapter has asked for a name or a parameter that only other releases have."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    is_adapters = frames and frames[-1].f_globals.get("__name__", "").startswith(_CALL_NATIVE_CODE)
    return bool(is_adapters and _misses_a_name(error) and release() != NEWEST_RELEASE)


def _misses_a_name(error: BaseException) -> bool:
    if isinstance(error, AttributeError):
        owner = error.obj
        home = owner.__name__ if isinstance(owner, ModuleType) else getattr(owner, "__module__", "")
        return home.partition(".")[0] in LIBRARIES
    is_bad_call = isinstance(error, TypeError) and _OTHER_PARAMETERS.search(str(error))
    return bool(is_bad_call) or isinstance(error, ImportError)


def _is_raised_by_opgap(error: BaseException) -> bool:
    """By accident: in its own code, or in plumbing that this has called wrongly."""
    # The last two come from the user's code, before any frame of that has run.
    if isinstance(error, OpgapError | SyntaxError | ImportError):
        return False
    for frame, _ in reversed([*traceback.walk_tb(error.__traceback__)]):
        module = frame.f_globals.get("__name__", "")
        package = module.partition(".")[0]
        if package == "opgap":
            return not (isinstance(error, RuntimeError) and module.startswith(_CALL_NATIVE_CODE))
        if package not in _PLUMBING and frame.f_code.co_name not in _LOOKUPS:
            return False
    return False


def _causes(error: BaseException) -> list[BaseException]:
    causes = [error]
    while (cause := causes[-1].__cause__) and cause not in causes:
        causes.append(cause)
    return causes


def _shorten(message: str) -> str:
    return message if len(message) <= _LONGEST_MESSAGE else f"{message[:_LONGEST_MESSAGE]} [...]"


def _is_disk_full(error: BaseException | None) -> bool:
    """A failed write is often hidden by a later error, in closing the file."""
    seen = []
    while error and error not in seen:
        seen.append(error)
        error = error.__cause__ or error.__context__
    return any(tells_of_a_full_disk(str(it)) for it in seen)


def _may_pass(error: BaseException) -> bool:
    if isinstance(error, OSError) and (
        error.errno in _PASSING_ERRNOS or any(code in str(error) for code in _PASSING_S3_ERRORS)
    ):
        return True
    return any(kind.__name__ in _PASSING_ERRORS for kind in type(error).__mro__)
