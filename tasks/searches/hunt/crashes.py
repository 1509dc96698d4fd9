"""Tells one crash from another by where it was raised, and a refusal from a fault."""

import re
import signal
import textwrap
import traceback
from dataclasses import dataclass
from pathlib import Path

from opgap.artifacts.store.searches import ScriptRun

# As in "[op_add.cpp:52] Check failed", or "In function f(), assert failed".
_RUNTIME_LOG = re.compile(r"\[(?:executorch:)?(\w+\.(?:cpp|h)):(\d+)\] (.*)")
_ROUTINE = re.compile(
    r"cpuinfo|threadpool|Reading file|Failed to open midr|InternalConsistency|successfully"
)
_REFUSALS = re.compile(
    r"Missing operator|kernel '.*' not found|Missing out variants|Core ATen|Aten Canonical"
    r"|Unhandled dtype|mismatched dtypes|[Uu]nsupported dtype|not yet implemented|is not supported"
)
# An operator's schema and the node's listing would crowd out what went wrong.
_LISTINGS = re.compile(
    r"<EdgeOpOverload: (\S+)>: schema = .*? -> (?:\(.*?\)|\S+)|While executing %(?s:.*)"
)
_LONGEST_QUOTE = 200


@dataclass(frozen=True)
class Crash:
    signature: str
    said: str
    is_native: bool = True
    """Python has not said what went wrong."""

    @property
    def is_refusal(self) -> bool:
        """The CPU kernels say plainly that they lack the operator, or its dtype."""
        return bool(_REFUSALS.search(self.said))


def raised_by(error: BaseException) -> Crash:
    while error.__cause__:
        error = error.__cause__
    frames = traceback.extract_tb(error.__traceback__)
    own = [it for it in frames if "/executorch/" in it.filename][-1:] or frames[-1:]
    names = dict.fromkeys(it.name for it in (own[0], frames[-1]))
    place = ":".join([Path(own[0].filename).name, *names])
    is_native = "/runtime/" in own[0].filename or "/opgap/" in own[0].filename
    message = _LISTINGS.sub(r"\1", str(error))
    said = textwrap.shorten(f"{type(error).__name__}: {message}", _LONGEST_QUOTE)
    return Crash(f"{type(error).__name__} in {place}", said, is_native)


def crash_in(log: str, crash: Crash) -> Crash:
    """The runtime raises only a number, and has logged why."""
    lines = (it for it in _RUNTIME_LOG.finditer(log) if not _ROUTINE.search(it[0]))
    if not (crash.is_native and (first := next(lines, None))):
        return crash
    status = "".join(re.findall(r" xnn_status_\w+", first[3])[:1])
    said = textwrap.shorten(first[0], _LONGEST_QUOTE)
    return Crash(f"{first[1]}:{first[2]}{status}", said)


def is_raised_in(ran: ScriptRun, signature: str) -> bool:
    """A script has the backend's steps itself, so where Python raises may have another file."""
    kind, _, place = signature.partition(" in ")
    if ran.status < 0 and signal.Signals(-ran.status).name == signature:
        return True
    words = (kind, place.rpartition(":")[2]) if place else kind.split()
    return ran.status != 0 and all(it in ran.output for it in words)
