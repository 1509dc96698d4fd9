"""Puts an exception into words, and says whether another try can help."""

import errno
import os

from opgap.configs.errors import OpgapError, SettingError, Unavailable
from opgap.tasks.workers.messages import Blame

_LONGEST_MESSAGE = 1500
_PASSING_ERRNOS = (errno.EAGAIN, errno.EBUSY, errno.EIO, errno.EMFILE, errno.ENFILE, errno.ESTALE)
# By name, as HTTP clients define their own, unrelated to the built-in ones.
_PASSING_ERRORS = {"ConnectionError", "TimeoutError", "NetworkError", "TimeoutException"}
# Arrow reports every S3 failure as a plain OSError.
_PASSING_S3_ERRORS = ("NETWORK_CONNECTION", "SLOW_DOWN", "SERVICE_UNAVAILABLE", "INTERNAL_FAILURE")


def describe(error: BaseException) -> str:
    causes = _causes(error)
    if isinstance(error, OpgapError):
        return str(error)
    if any(map(_is_disk_full, causes)):
        return (
            f"The disk is full. Free some space, as with 'opgap gc', then 'opgap rerun'. ({error})"
        )
    # ExecuTorch wraps a pass's error in one that only names the pass.
    shown = [error] if causes[-1] is error else [error, causes[-1]]
    return "\nCaused by ".join(
        f"{type(cause).__name__}: {_shorten(str(cause).strip())}" for cause in shown
    )


def blame_for(error: BaseException) -> Blame:
    causes = _causes(error)
    if isinstance(error, Unavailable):
        return Blame.SET_UP
    if isinstance(error, SettingError):
        return Blame.SETTING
    if any(map(_is_disk_full, causes)):
        return Blame.MACHINE
    return Blame.CHANCE if any(map(_may_pass, causes)) else Blame.JOB


def _causes(error: BaseException) -> list[BaseException]:
    causes = [error]
    while (cause := causes[-1].__cause__) and cause not in causes:
        causes.append(cause)
    return causes


def _shorten(message: str) -> str:
    return message if len(message) <= _LONGEST_MESSAGE else f"{message[:_LONGEST_MESSAGE]} [...]"


def _is_disk_full(error: BaseException) -> bool:
    # By its text, since torch and Arrow report it in exceptions of their own.
    return any(os.strerror(number) in str(error) for number in (errno.ENOSPC, errno.EDQUOT))


def _may_pass(error: BaseException) -> bool:
    if isinstance(error, OSError) and (
        error.errno in _PASSING_ERRNOS or any(code in str(error) for code in _PASSING_S3_ERRORS)
    ):
        return True
    return any(kind.__name__ in _PASSING_ERRORS for kind in type(error).__mro__)
