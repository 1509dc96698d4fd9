"""What a .pte says of its own methods."""

import mmap
from dataclasses import dataclass
from pathlib import Path
from typing import cast

from opgap.tasks.devices.board_runner import Table, read_methods

# Slots of ExecuTorch's program.fbs.
_NAME, _OVERLOAD, _INPUTS, _OPERATORS, _DELEGATES, _COMPILE_SPECS = 0, 1, 3, 6, 7, 2
_ARENAS = 8


@dataclass(frozen=True)
class MethodContents:
    takes_inputs: bool
    """A constant method, such as get_max_seq_len, does not."""
    operators: list[str]
    delegates: list[tuple[str, dict[str, bytes]]]
    """The id and the compile specs of each."""
    planned_bytes: int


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
        )
        for name, plan in read_methods(content).items()
    }


def methods_in(program: Path) -> list[MethodContents]:
    with (
        program.open("rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content,
    ):
        return [*read_contents(cast(bytes, content)).values()]
