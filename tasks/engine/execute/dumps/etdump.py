"""Reads the tensors of an ETDump."""

import math
import mmap
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
from executorch.devtools.etdump.serialize import deserialize_from_etdump_flatcc
from executorch.exir.tensor import get_scalar_type

from opgap.configs.errors import OpgapError

_EXECUTION = "Execute"


class DumpError(OpgapError):
    """An ETRecord or ETDump is damaged, or lacks what is needed."""


class Place(NamedTuple):
    """Where in an execution a tensor was logged. It is the same for every sample."""

    instruction: int
    name: str | None
    """The delegate's own name for a tensor from its inside."""
    position: int


@dataclass
class Logged:
    """One execution. Its tensors are views of the debug buffer."""

    tensors: dict[Place, torch.Tensor] = field(default_factory=dict)
    outputs: list[Any] = field(default_factory=list)


def read_etdump(etdump: Path, debug_buffer: Path) -> list[Logged]:
    try:
        blocks = deserialize_from_etdump_flatcc(etdump.read_bytes()).run_data
    except Exception as error:
        raise DumpError(f"{etdump.name} is damaged or no ETDump. The log says why.") from error
    buffer = _map(debug_buffer)
    executions = []
    for block in blocks:
        events = [event.debug_event for event in block.events or () if event.debug_event]
        if events and block.name == _EXECUTION:
            executions.append(_read_execution(events, buffer, debug_buffer))
    return executions


def _map(path: Path) -> mmap.mmap | bytes:
    with path.open("rb") as file:
        # Copy-on-write, as torch wants a buffer that it could write to.
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY) if path.stat().st_size else b""


def _read_execution(events: list[Any], buffer: mmap.mmap | bytes, path: Path) -> Logged:
    logged = Logged()
    counts: Counter[tuple[int, str | None]] = Counter()
    for event in events:
        entry = event.debug_entry
        described = entry.tensor_list.tensors if entry.tensor_list else [entry.tensor]
        tensors = [_tensor(tensor, buffer, path) for tensor in described if tensor]
        if entry.output and entry.output.bool_val:
            logged.outputs += tensors or [_scalar(entry)]
            continue
        number = event.delegate_debug_id_int
        name = event.delegate_debug_id_str or (None if number in (None, -1) else str(number))
        for tensor in tensors:
            key = event.instruction_id, name
            logged.tensors[Place(*key, counts[key])] = tensor
            counts[key] += 1
    return logged


def _scalar(entry: Any) -> Any:
    boxes = entry.int_value, entry.double_value, entry.float_value, entry.bool_value
    return next((value for box in boxes if box for value in vars(box).values()), None)


def _tensor(described: Any, buffer: mmap.mmap | bytes, path: Path) -> torch.Tensor:
    dtype, count = get_scalar_type(described.scalar_type), math.prod(described.sizes)
    if not count:
        return torch.empty(described.sizes, dtype=dtype)
    offset = described.offset
    if offset is None or offset < 0 or offset + count * dtype.itemsize > len(buffer):
        raise DumpError(
            f"{path.name} is too short for the ETDump's tensors. Give the debug buffer of the same"
            " run, and capture it with a larger one if it was cut off."
        )
    flat = torch.frombuffer(buffer, dtype=dtype, count=count, offset=offset)
    return flat.as_strided(described.sizes, described.strides)
