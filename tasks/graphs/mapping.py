"""Keeps a program's large tensors in files of their own, which each stage maps and none reads."""

import contextlib
import json
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.nn import Parameter

from opgap.artifacts.files import LEAST_SHARED_BYTES, TENSOR, TENSOR_BLOB
from opgap.tasks.compat import patches

_MAPPED: weakref.WeakKeyDictionary[torch.UntypedStorage, Path] = weakref.WeakKeyDictionary()
"""The blob that each was mapped from."""


@contextlib.contextmanager
def tensors_set_aside(program: ExportedProgram, beside: Path) -> Iterator[str]:
    """Meanwhile the program has one value in place of each. Yields what `map_tensors` needs."""
    files: dict[tuple[int, int], str] = {}
    places = []
    with contextlib.ExitStack() as undoing:
        for at, tensors in enumerate(_tensors_of(program)):
            large = {name: it for name, it in tensors.items() if _is_large(it)}
            for name, tensor in large.items():
                # By memory, since equal tensors must stay apart, and tied ones together.
                storage = tensor.untyped_storage()
                if (memory := (storage.data_ptr(), storage.nbytes())) not in files:
                    files[memory] = f"{beside.name}.{len(files)}{TENSOR}"
                    _write(storage, beside.with_name(files[memory]))
                view = tensor.storage_offset(), tensor.shape, tensor.stride()
                places.append((at, name, files[memory], storage.nbytes(), view))
            hollow = {name: _one_value_like(it) for name, it in large.items()}
            undoing.enter_context(patches.changed_items(tensors, hollow))
        yield json.dumps(places)


@torch.no_grad()
def map_tensors(program: ExportedProgram, places: str, path_of: Callable[[str], Path]) -> None:
    """A write to one changes only this process's copy of that page."""
    storages: dict[str, Any] = {}
    for at, name, file, size, view in json.loads(places):
        if file not in storages:
            path = path_of(file)
            storages[file] = torch.UntypedStorage.from_file(str(path), False, size)
            # Any other file may be gone before a link to it is committed.
            if path.name == TENSOR_BLOB:
                _MAPPED[storages[file]] = path
        _tensors_of(program)[at][name].set_(storages[file], *view)


def _write(storage: torch.UntypedStorage, file: Path) -> None:
    """One that is still as it was mapped becomes a link, which the store takes for that blob."""
    source, size = _MAPPED.get(storage), storage.nbytes()
    words = torch.empty(0, dtype=torch.uint8 if size % 8 else torch.int64).set_(storage)
    # An earlier try may have left a link, and to write through that would destroy its blob.
    file.unlink(missing_ok=True)
    # Not every file system has links.
    with contextlib.suppress(OSError):
        if source and source.stat().st_size == size:
            stored = torch.from_file(str(source), False, len(words), dtype=words.dtype)
            if torch.equal(words, stored):
                return file.symlink_to(source)
    return words.numpy().tofile(file)


def _tensors_of(program: ExportedProgram) -> tuple[dict[str, Any], ...]:
    return program.state_dict, program.constants


def _is_large(value: Any) -> bool:
    is_plain = type(value) in (torch.Tensor, Parameter) and value.layout is torch.strided
    return is_plain and value.is_cpu and value.untyped_storage().nbytes() >= LEAST_SHARED_BYTES


def _one_value_like(tensor: torch.Tensor) -> torch.Tensor:
    value = torch.zeros(1, dtype=tensor.dtype)
    return Parameter(value, tensor.requires_grad) if isinstance(tensor, Parameter) else value
