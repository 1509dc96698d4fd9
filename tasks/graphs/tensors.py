"""Converts between torch's tensors and the rows that store them."""

from collections.abc import Iterable
from typing import Any

import torch

from opgap.artifacts.tables.tensors import (
    TensorKey,
    TensorKind,
    TensorReader,
    TensorRow,
    TensorWriter,
)
from opgap.configs.targets import FORWARD


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def as_tensor(value: Any) -> torch.Tensor:
    """A Python number becomes a scalar tensor that holds it exactly."""
    if isinstance(value, torch.Tensor):
        return value.detach()
    return torch.tensor(value, dtype=torch.float64 if isinstance(value, float) else None)


def same_values(one: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    """Element by element. A NaN is the same as another."""
    return (one == other) | (one.isnan() & other.isnan())


def raw_bytes(tensor: torch.Tensor) -> memoryview:
    """The elements in logical order."""
    flat = tensor.detach().resolve_conj().resolve_neg().reshape(-1)
    if flat.stride(0) != 1:
        flat = flat.clone(memory_format=torch.contiguous_format)
    return flat.view(torch.uint8).numpy().data


def to_row(
    key: TensorKey,
    value: Any,
    scale: float | None = None,
    zero_point: int | None = None,
    method: str = FORWARD,
    node_id: str | None = None,
) -> TensorRow:
    tensor = as_tensor(value)
    low, high, nan_count = _statistics(tensor)
    return TensorRow(
        **key._asdict(),
        node_id=node_id,
        method=method,
        dtype=dtype_name(tensor.dtype),
        shape=tuple(tensor.shape),
        scale=scale,
        zero_point=zero_point,
        min=low,
        max=high,
        nan_count=nan_count,
        data=raw_bytes(tensor).tobytes(),
    )


def from_row(row: TensorRow) -> torch.Tensor:
    """The tensor as stored, not dequantized."""
    dtype = getattr(torch, row.dtype)
    if not row.data:
        return torch.empty(row.shape, dtype=dtype)
    return torch.frombuffer(bytearray(row.data), dtype=dtype).reshape(row.shape)


def write_sequence(
    writer: TensorWriter,
    kind: TensorKind,
    sample: int,
    values: Iterable[Any],
    call: int = 0,
    method: str = FORWARD,
) -> None:
    for index, value in enumerate(values):
        writer.write(to_row(TensorKey(kind, sample, None, index, call), value, method=method))


def read_sequence(
    reader: TensorReader, kind: TensorKind, sample: int, call: int = 0
) -> list[torch.Tensor]:
    return [from_row(row) for row in reader.sequence(kind, sample, call)]


def _statistics(tensor: torch.Tensor) -> tuple[float | None, float | None, int]:
    if tensor.numel() == 0 or tensor.is_complex():
        return None, None, int(tensor.isnan().sum())
    if tensor.dtype not in (torch.float32, torch.int8, torch.int64):
        tensor = tensor.double()
    low, high = torch.aminmax(tensor)
    if not low.isnan():
        return float(low), float(high), 0
    numbers = tensor[~tensor.isnan()]
    return *_statistics(numbers)[:2], tensor.numel() - numbers.numel()


def last_position(logits: torch.Tensor) -> torch.Tensor:
    """Some programs return only that, with no axis for positions."""
    return logits[:, -1] if logits.dim() > 2 else logits
