"""What has to be known of a program to tell which node each tensor of its ETDump belongs to."""

from collections.abc import Sequence
from typing import Any, Self

import torch

from opgap.artifacts.formats import FORMAT, Record


class Encoding(Record):
    scale: float
    zero_point: int
    low: int
    high: int

    def quantize(self, values: torch.Tensor) -> torch.Tensor:
        return ((values.double() / self.scale).round() + self.zero_point).clamp(self.low, self.high)

    def dequantize(self, integers: torch.Tensor) -> torch.Tensor:
        return (integers.double() - self.zero_point) * self.scale


class NativeTensor(Record):
    """A tensor that a delegate dumps from its inside."""

    name: str
    et_debug_handle: int | None
    """None for one that the backend added."""
    output_index: int = 0
    shape: Sequence[int] = ()
    axis_order: Sequence[int] | None = None
    """How the dump permutes it. Empty if it does not, and None if that is not known."""
    encoding: Encoding | None = None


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
            {int(key): value for key, value in (by_method or {}).get("forward", {}).items()}
            for by_method in (
                record._debug_handle_map,
                record._delegate_map,
                record._instruction_id_to_num_outs_map,
            )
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
