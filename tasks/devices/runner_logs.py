"""What a runner's log says of its latency and its failures, on a terminal or in logcat."""

import re
import signal

from opgap.configs.errors import OpgapError, Unavailable
from opgap.tasks.devices.links import CommandResult, DeviceError

KILLED = 128
_CANNOT_START = (126, 127)
_ITERATION = re.compile(r"Iteration \d+ of \d+: ([\d.]+) ms")
_TOTAL = re.compile(r"executed successfully (\d+) time\(s\) in ([\d.]+) ms")
_ERROR_PREFIXES = (
    r"[EF] [\d:.]+ executorch:\S+",
    r"[EF]/[^(\n]+\( *\d+\):",
    r"\[ERROR\] \[[^]\n]+\]:",
    "opgap-runner:",
)
_ERROR = re.compile(rf"^(?:{'|'.join(_ERROR_PREFIXES)}) (.+?)\r?$", re.MULTILINE)
MISSING_BACKEND = re.compile(r"Backend (\w+) is not registered")
_NO_LIBRARY = re.compile(r"CANNOT LINK EXECUTABLE|error while loading shared libraries")
_LOG_END_LINES = 6


class RunnerFailed(OpgapError):
    """The runner refused the program, or died of it."""


def seconds_in(log: str) -> list[float]:
    """Of each execution, or their mean. A runner that was built without logging has none."""
    times = [float(each) for each in _ITERATION.findall(log)]
    times = times or [float(total) / int(count) for count, total in _TOTAL.findall(log)]
    return [it / 1000 for it in times]


def failure_in(answer: CommandResult, where: str) -> Exception:
    """Only a `RunnerFailed` starts a search for the operator."""
    end = "\n".join(f"  {line}" for line in answer.text.splitlines()[-_LOG_END_LINES:])
    if _NO_LIBRARY.search(answer.text):
        return Unavailable(
            f"{where} lacks a library. Name its folder in the device's 'env', as LD_LIBRARY_PATH."
            f"\n{end}"
        )
    if answer.status in _CANNOT_START:
        return Unavailable(
            f"Cannot start {where}. Set the device's 'runner' to its full path there.\n{end}"
        )
    if lacking := MISSING_BACKEND.search(answer.text):
        return Unavailable(f"{where} was built without {lacking[1]}. Build it with that backend.")
    death = answer.status - KILLED if answer.status - KILLED in set(signal.Signals) else None
    how = f"died of {signal.Signals(death).name}" if death else f"ended with status {answer.status}"
    said = _ERROR.search(answer.text)
    # The runtime aborts on every error alike, so without its words any operator could be blamed.
    if death == signal.SIGABRT and not answer.output.strip():
        return DeviceError(
            f"{where} {how}, and logged nothing. Build it with -DEXECUTORCH_ENABLE_LOGGING=ON to"
            " learn why."
        )
    cause = f"\nCaused by {said[1]}" if said else ""
    # With neither, the command never got as far as the program.
    kind = RunnerFailed if death or said else DeviceError
    return kind(f"{where} {how}.{cause}\nIts log ends with:\n{end}")
