"""Reads the times of an ETDump. ExecuTorch's own reader would take longer than the timing."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from opgap.tasks.devices.board_runner import Table

# Slots of ExecuTorch's etdump_schema_flatcc.fbs, whose buffers start with their size.
_SIZE_BYTES, _BLOCKS, _EVENTS, _PROFILE = 4, 1, 3, 0
_NAME, _INSTRUCTION, _DELEGATES_NUMBER, _DELEGATES_NAME, _START, _END = 0, 2, 3, 4, 6, 7
_EXECUTION, _KERNEL = b"Execute", "native_call_"
_TICKS_PER_MS = 1e6


class Event(NamedTuple):
    """Something that a call spent time on."""

    instruction: int
    is_delegated: bool
    name: str | None
    """Of the CPU kernel, or what a delegate calls a kernel inside it. None for a whole delegate."""

    @property
    def is_inside(self) -> bool:
        return self.is_delegated and self.name is not None


def read_times(etdump: bytes) -> list[dict[Event, float]]:
    """For each execution, the milliseconds of its events, in their order."""
    blocks = Table(etdump, _SIZE_BYTES).tables(_BLOCKS)
    executions = (_added_up(block) for block in blocks if block.text(_NAME) == _EXECUTION)
    return [*filter(None, executions)]


def _added_up(block: Table) -> dict[Event, float]:
    """A loop runs its instructions several times."""
    times: dict[Event, float] = defaultdict(float)
    for event, ticks in _events(block):
        times[event] += ticks / _TICKS_PER_MS
    return times


def _events(block: Table) -> Iterator[tuple[Event, int]]:
    """An event is logged as it ends, so after those that it holds."""
    kernel, inside = "", list[tuple[Event, int, int]]()
    for event in (it.table(_PROFILE) for it in block.tables(_EVENTS) if it.has(_PROFILE)):
        name, instruction = event.text(_NAME).decode(), event.number(_INSTRUCTION, "i")
        start, end = event.number(_START, "Q"), event.number(_END, "Q")
        if name.startswith(_KERNEL):
            kernel = name.removeprefix(_KERNEL)
        elif name == "OPERATOR_CALL":
            yield Event(instruction, False, kernel), end - start
        elif name == "DELEGATE_CALL":
            yield Event(instruction, True, None), end - start
            # A delegate may have a clock of its own, or count cycles.
            if all(start <= since <= end for _, since, _ in inside):
                yield from ((each, until - since) for each, since, until in inside)
            inside = []
        elif not name:
            own = event.text(_DELEGATES_NAME).decode() or str(event.number(_DELEGATES_NUMBER, "i"))
            inside.append((Event(instruction, True, own), start, end))
