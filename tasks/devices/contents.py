"""What a .pte says of its own methods."""

import mmap
from dataclasses import dataclass
from pathlib import Path
from typing import cast

from opgap.tasks.devices.board_runner import Table, read_methods

# Slots of ExecuTorch's program.fbs.
_NAME, _OVERLOAD, _INPUTS, _OPERATORS, _DELEGATES, _COMPILE_SPECS = 0, 1, 3, 6, 7, 2
_INLINE_DATA, _SEGMENTS, _PROCESSED, _IS_IN_A_SEGMENT = 3, 4, 1, 0
_SEGMENT_BASE = slice(24, 32)


@dataclass(frozen=True)
class MethodContents:
    takes_inputs: bool
    """A constant method, such as get_max_seq_len, does not."""
    operators: list[str]
    delegates: list[tuple[str, dict[str, bytes]]]
    """The id and the compile specs of each."""


def read_contents(content: bytes) -> dict[str, MethodContents]:
    def specs(delegate: Table) -> dict[str, bytes]:
        return {spec.text(0).decode(): spec.text(1) for spec in delegate.tables(_COMPILE_SPECS)}

    return {
        name: MethodContents(
            bool(plan.numbers(_INPUTS, "i")),
            [
                f"{it.text(_NAME).decode()}.{it.text(_OVERLOAD).decode()}"
                for it in plan.tables(_OPERATORS)
            ],
            [(it.text(0).decode(), specs(it)) for it in plan.tables(_DELEGATES)],
        )
        for name, plan in read_methods(content).items()
    }


def compiled_delegates(content: bytes) -> set[bytes]:
    program, base = Table(content, 0), int.from_bytes(content[_SEGMENT_BASE], "little")

    def read(place: Table) -> bytes:
        if not place.byte(_IS_IN_A_SEGMENT):
            return program.tables(_INLINE_DATA)[place.number(1, "I")].text(0)
        segment = program.tables(_SEGMENTS)[place.number(1, "I")]
        start = base + segment.number(0, "Q")
        return content[start : start + segment.number(1, "Q")]

    plans = read_methods(content).values()
    return {read(it.table(_PROCESSED)) for plan in plans for it in plan.tables(_DELEGATES)}


def operators_in(program: Path) -> list[str]:
    """Those outside its delegates."""
    with (
        program.open("rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content,
    ):
        methods = read_contents(cast(bytes, content)).values()
    return [name for method in methods for name in method.operators]
