"""What a .pte says of its own methods."""

import mmap
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import cast

from opgap.tasks.devices.board_runner import Table, read_methods

# Slots of ExecuTorch's program.fbs.
_NAME, _OVERLOAD, _INPUTS, _OPERATORS, _DELEGATES, _COMPILE_SPECS = 0, 1, 3, 6, 7, 2
_VALUES, _OUTPUTS, _ARENAS, _INLINE_DATA, _SEGMENTS = 2, 4, 8, 3, 4
_INT, _DOUBLE = 2, 4
# In the header that follows the FlatBuffer's own.
_SEGMENT_BASE = 24


@dataclass(frozen=True)
class MethodContents:
    takes_inputs: bool
    """A constant method, such as get_max_seq_len, does not."""
    operators: list[str]
    delegates: list[tuple[str, dict[str, bytes]]]
    """The id and the compile specs of each."""
    planned_bytes: int
    shares_state: bool
    """With the program's other methods."""
    constant: float | None
    """What it returns, if that is one fixed number."""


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
            sum(plan.numbers(_ARENAS, "q")[1:]),
            # The first arena is never used, and shared state gets a third.
            len(plan.numbers(_ARENAS, "q")) > 2,
            _constant_of(plan),
        )
        for name, plan in read_methods(content).items()
    }


def _constant_of(plan: Table) -> float | None:
    outputs = plan.numbers(_OUTPUTS, "i")
    if plan.numbers(_INPUTS, "i") or len(outputs) != 1:
        return None
    value = plan.tables(_VALUES)[outputs[0]]
    if value.byte(0) == _INT:
        return value.table(1).number(0, "q")
    return value.table(1).real(0) if value.byte(0) == _DOUBLE else None


def delegate_data(content: bytes, delegate_id: str) -> Iterator[bytes]:
    """What that backend has compiled, for each of its delegates."""
    program = Table(content, 0)
    delegates = (it for plan in read_methods(content).values() for it in plan.tables(_DELEGATES))
    for data in (it.table(1) for it in delegates if it.text(0).decode() == delegate_id):
        is_inline, index = not data.byte(0), data.number(1, "I")
        if is_inline:
            yield program.tables(_INLINE_DATA)[index].text(0)
        else:
            segment = program.tables(_SEGMENTS)[index]
            start = struct.unpack_from("<Q", content, _SEGMENT_BASE)[0] + segment.number(0, "Q")
            yield content[start : start + segment.number(1, "Q")]


def methods_in(program: Path) -> dict[str, MethodContents]:
    with (
        program.open("rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content,
    ):
        return read_contents(cast(bytes, content))
