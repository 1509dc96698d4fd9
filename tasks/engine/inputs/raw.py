"""Qualcomm's inputs: a file of bare values for each tensor, and a list with one call a line."""

import math
import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import torch

from opgap.configs.errors import suggest
from opgap.configs.models import RAW_SUFFIX, TEXT_SUFFIXES
from opgap.configs.text import read_text
from opgap.tasks.engine.inputs.tensor_files import cast_warning
from opgap.tasks.engine.model.errors import InputError
from opgap.tasks.engine.model.items import Batch, Item
from opgap.tasks.engine.model.signature import Signature, Slot
from opgap.tasks.graphs.tensors import dtype_name

_OUTPUT_NAMES = ("#", "%")
_LONGEST_START = 4096
# Spaces separate the files, but a name may have some too.
_BETWEEN_FILES = re.compile(rf"(?<={re.escape(RAW_SUFFIX)})\s+", re.IGNORECASE)


def is_input_list(file: Path) -> bool:
    if file.suffix.lower() not in TEXT_SUFFIXES:
        return False
    with file.open("rb") as opened:
        if RAW_SUFFIX.encode() not in opened.read(_LONGEST_START).replace(b"\0", b"").lower():
            return False
    return all(line.lower().endswith(RAW_SUFFIX) for _, line in _lines(file))


def items_in_list(file: Path) -> Iterator[Item]:
    for number, line in _lines(file):
        where = f"{file.name}, line {number}"
        entries = (it.rpartition(":=") for it in _BETWEEN_FILES.split(line))
        parts = {
            name or position: _find(written, file.parent, where)
            for position, (name, _, written) in enumerate(entries)
        }
        yield Item(" ".join(it.name for it in parts.values()), file=file, where=where, parts=parts)


def read_raw(item: Item, signature: Signature, warnings: list[str]) -> Batch:
    slots, where = {slot.name: slot for slot in signature.slots}, item.where or str(item.file)
    parts = item.parts or {0: item.file}
    if len(parts) != len(slots):
        raise InputError(
            f"{where} gives {len(parts)} file(s), but the model takes: {', '.join(slots)}. List"
            " one file for each argument on every line of an input_list.txt."
        )
    # A converter gives the inputs names of its own, so with none of the model's their order counts.
    if slots.keys().isdisjoint(parts):
        parts = dict(zip(slots, parts.values(), strict=True))
    for name in map(str, parts.keys() - slots.keys()):
        raise InputError(f"{where}: the model has no argument '{name}'. {suggest(name, slots)}")
    given = {name: _tensor(parts[name], slot, warnings) for name, slot in slots.items()}
    return Batch(signature.complete(given, where), [item])


def _lines(file: Path) -> list[tuple[int, str]]:
    lines = enumerate((it.strip() for it in read_text(file).split("\n")), 1)
    return [(number, it) for number, it in lines if it and not it.startswith(_OUTPUT_NAMES)]


def _find(written: str, folder: Path, where: str) -> Path:
    """A list often has the paths that the files had on the phone, or from another folder."""
    steps = PurePosixPath(written.replace("\\", "/")).parts
    candidates = (folder.joinpath(*steps[start:]) for start in range(len(steps)))
    if found := next(filter(Path.is_file, candidates), None):
        return Path(os.path.normpath(found))
    raise InputError(f"{where}: there is no file {written}. Put it beside the list.")


def _tensor(file: Path, slot: Slot, warnings: list[str]) -> torch.Tensor:
    """In the argument's dtype, or in the 32 bits that Qualcomm's tools use for every type."""
    data, own = bytearray(file.read_bytes()), slot.example.dtype
    readings = [
        torch.frombuffer(data, dtype=dtype).reshape(shape)
        for dtype in (own, torch.float32)
        if (shape := _shape(slot, len(data) / dtype.itemsize)) is not None
    ]
    if not readings:
        raise InputError(
            f"{file} has {len(data):,} bytes, and '{slot.name}' takes {dtype_name(own)}"
            f" {slot.shape_text}. Write it again in that type and shape, or save it as .npy."
        )
    tensor, in_32_bits = readings[0], readings[-1]
    if tensor.dtype == torch.int64 and tensor.abs().max() >= 2**32:
        # Two values of 32 bits, read as one.
        tensor = in_32_bits
    elif tensor.shape != in_32_bits.shape and own != torch.int64:
        warnings.append(
            f"The .raw files of '{slot.name}' were read as {dtype_name(own)}, though their size"
            " fits 32-bit values too. To be sure, save them as .npy."
        )
    if tensor.itemsize == 4 and not own.is_floating_point:
        # The bits of a modest integer are no whole number as a float.
        floats = tensor.view(torch.float32)
        tensor = floats if floats.eq(floats.round()).all() else tensor.view(torch.int32)
    if tensor.dtype != own:
        warnings.append(cast_warning(slot, tensor.dtype))
    if tensor.dim() > 3:
        warnings.append(
            f"A .raw file has no shape, so '{slot.name}' was read as {slot.shape_text}. Qualcomm's"
            " converters, unlike ExecuTorch, want the channels last."
        )
    return tensor


def _shape(slot: Slot, count: float) -> list[int] | None:
    """With so many elements. Where several axes vary, only the example's can be told."""
    shape = [*slot.example.shape]
    varying = [axis for axis, lengths in enumerate(slot.lengths) if len(lengths) > 1]
    if len(varying) == 1 and slot.example.numel():
        shape[varying[0]] = int(count * shape[varying[0]] / slot.example.numel())
    return shape if 0 < count == math.prod(shape) and slot.fits(shape) else None
