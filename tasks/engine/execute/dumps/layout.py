"""What has to be known of a program to tell which node each tensor of its ETDump belongs to."""

from collections.abc import Sequence
from typing import Any

from typing_extensions import Self

from opgap.artifacts.formats import FORMAT, Record
from opgap.configs.targets import FORWARD
from opgap.tasks.compat.exir import instruction_maps_of
from opgap.tasks.graphs.encoding import NativeTensor


class Instruction(Record):
    et_debug_handles: tuple[int, ...]
    backend: str | None = None
    outputs: int = 1
    """A delegate call logs its inputs too, and then this many outputs."""


class DumpLayout(Record):
    format: int = FORMAT
    instructions: dict[int, Instruction]
    natives: tuple[NativeTensor, ...]
    buffer_bytes: int = 0

    @classmethod
    def of(cls, record: Any, natives: Sequence[NativeTensor] = (), buffer_bytes: int = 0) -> Self:
        """From an ETRecord. Without `natives`, it has only the names that the record maps."""
        handles, delegates, outputs = (
            {int(key): value for key, value in (by_method or {}).get(FORWARD, {}).items()}
            for by_method in instruction_maps_of(record)
        )
        named = (
            NativeTensor(name=str(name), et_debug_handle=its_handles[-1])
            for delegate in delegates.values()
            for name, its_handles in (delegate["delegate_map"] or {}).items()
            if its_handles
        )
        instructions = {
            number: Instruction(
                et_debug_handles=[h for h in (its if isinstance(its, list) else [its]) if h],
                backend=delegates.get(number, {}).get("name"),
                outputs=outputs.get(number, 1),
            )
            for number, its in handles.items()
        }
        return cls(instructions=instructions, natives=natives or named, buffer_bytes=buffer_bytes)
