"""A program's inputs and outputs as its .pte declares them, and their raw bytes."""

import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from opgap.tasks.devices.board_runner import NUMBER_FORMATS, read_interface
from opgap.tasks.graphs.tensors import raw_bytes


@dataclass(frozen=True)
class Port:
    """A tensor input or output."""

    dtype: torch.dtype
    bound: tuple[int, ...]
    """Its shape at the upper bound."""
    dim_order: tuple[int, ...]
    is_dynamic: bool

    @property
    def most_bytes(self) -> int:
        return math.prod(self.bound) * self.dtype.itemsize

    def encode(self, tensor: torch.Tensor) -> bytes:
        """The runner wants a file of the upper bound's size, and reads its start."""
        return bytes(raw_bytes(tensor.permute(self.dim_order))).ljust(self.most_bytes, b"\0")

    def could_be(self, byte_count: int) -> bool:
        if not self.is_dynamic:
            return byte_count == self.most_bytes
        return byte_count <= self.most_bytes and byte_count % self.dtype.itemsize == 0

    def decode(self, data: bytes, expected: Sequence[int] | None) -> torch.Tensor:
        """With the wrong number of elements it stays flat, and so has the wrong shape."""
        flat = torch.frombuffer(bytearray(data), dtype=self.dtype) if data else torch.empty(0)
        shape = expected if self.is_dynamic and expected is not None else self.bound
        if flat.numel() != math.prod(shape) or len(shape) != len(self.bound):
            return flat.to(self.dtype)
        in_memory = flat.to(self.dtype).reshape([shape[axis] for axis in self.dim_order])
        return in_memory.permute([self.dim_order.index(axis) for axis in range(len(shape))])


def encode_number(value: Any) -> bytes:
    return b"" if value is None else struct.pack(NUMBER_FORMATS[type(value).__name__], value)


def read_ports(program: Path, method: str) -> tuple[list[Port | None], list[Port | None]]:
    """The inputs and the outputs. None for what is no tensor."""
    inputs, outputs = (
        [Port(getattr(torch, it.dtype), *it[2:]) if it.kind == "tensor" else None for it in side]
        for side in read_interface(program.read_bytes(), method)
    )
    return inputs, outputs
