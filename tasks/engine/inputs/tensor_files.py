"""Samples from .npy, .npz, .pt and .safetensors files. None is loaded in a way that runs code."""

import pickle
import re
import zipfile
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch

from opgap.configs.errors import suggest
from opgap.configs.models import ModelConfig
from opgap.tasks.compat.pytorch import pytree
from opgap.tasks.engine.inputs.columns import LABEL_NAMES
from opgap.tasks.engine.inputs.tensor_labels import items_of, take_labels
from opgap.tasks.engine.model.errors import InputError
from opgap.tasks.engine.model.items import Batch, Item
from opgap.tasks.engine.model.signature import Signature, Slot, path_text
from opgap.tasks.graphs.layouts import misplaced
from opgap.tasks.graphs.tensors import dtype_name

_OBJECTS = object()


def read_tensor_file(
    item: Item, model: ModelConfig, signature: Signature, warnings: list[str], has_labels: bool
) -> Iterator[Batch]:
    file, done = item.file, 0
    take = partial(take_labels, name=model.columns.label, signature=signature)
    whole, shared = take(_load(file)) if model.metrics else (_load(file), None)
    parts = _split_list(whole, signature)
    for at, part in enumerate(parts):
        content, labels = take(part) if model.metrics and shared is None else (part, shared)
        if labels is _OBJECTS:
            raise InputError(f"{file} has its labels as objects. Save them with .astype(str).")
        if shared is not None and len(parts) > 1:
            labels = shared[at] if at < len(shared) else []
        if has_labels and model.columns.label and labels is None and item.label is None:
            names = [*map(str, content)] if isinstance(content, Mapping) else []
            hint = suggest(model.columns.label, names) if names else "Save them under that name."
            raise InputError(f"{file} has no labels '{model.columns.label}'. {hint}")
        given, labels = (
            by_argument(content, signature, file, warnings),
            labels if has_labels else None,
        )
        for batch in read_arrays(given, labels, item, done, model, signature, warnings):
            done += len(batch.items)
            yield batch


def read_arrays(
    given: dict[str, Any],
    labels: Any,
    item: Item,
    done: int,
    model: ModelConfig,
    signature: Signature,
    warnings: list[str],
) -> Iterator[Batch]:
    """Each argument's array holds one sample or many. `done` rows of the item came before."""
    file = item.file
    slots = (it for it in signature.slots if it.name in given)
    stacks = {slot.name: _unstack(given[slot.name], slot) for slot in slots}
    counts = {name: len(stack) for name, stack in stacks.items()}
    if len(set(counts.values())) != 1 or 0 in counts.values():
        raise InputError(
            f"{file}: every argument needs the same number of samples, and at least one."
            f" Found: {counts or 'no tensors'}."
        )
    used = {name: stack[: model.max_samples] for name, stack in stacks.items()}
    warnings.extend(_warnings(given, used, signature, file))
    # Labels are counted against all samples. With one to spare, even a first is numbered.
    most = model.max_samples + 1 if model.max_samples and labels is None else None
    every = [*zip(*(stack[:most] for stack in stacks.values()), strict=True)]
    for values, items in zip(every, items_of(item, every, labels, done), strict=True):
        tensors = signature.complete(dict(zip(stacks, values, strict=True)), str(file))
        yield Batch(tensors, items)


def array_names(file: Path) -> list[str]:
    """Empty unless it is a file of named tensors, or of a list of such samples."""
    content = _load(file) if file.suffix.lower() in (".npz", ".safetensors", ".pt", ".pth") else ()
    first = content[0] if isinstance(content, list | tuple) and content else content
    return [*first] if isinstance(first, Mapping) else []


def _load(file: Path) -> Any:
    """Mapped where the format allows it, so that only the samples that are used are read."""
    suffix = file.suffix.lower()
    try:
        if suffix == ".safetensors":
            return safetensors.torch.load_file(file)
        if suffix in (".pt", ".pth"):
            return torch.load(
                file, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(file)
            )
        stored = np.load(file, mmap_mode="c", allow_pickle=False)
        if isinstance(stored, np.ndarray):
            return _from_numpy(stored)
        with stored:
            arrays = {name: _member(stored, name) for name in stored.files}
        inputs = [it for name, it in arrays.items() if name.lower() not in LABEL_NAMES[:2]]
        if not any(isinstance(it, torch.Tensor) for it in inputs or arrays.values()):
            raise ValueError("it has no array of numbers to take as input")
        # np.savez(file, a, b) stores its arrays as arr_0 and arr_1.
        is_positional = all(re.fullmatch(r"arr_\d+", name) for name in arrays)
        return tuple(arrays.values()) if is_positional else arrays
    except pickle.UnpicklingError:
        reason = "it is damaged, or holds objects that only running code could restore"
    except Exception as error:
        reason = str(error).partition(". ")[0] or "it is empty or cut short"
    raise InputError(
        f"{file} cannot be read: {reason}. Save it again, with plain tensors or arrays."
    )


def _member(stored: Any, name: str) -> Any:
    """pandas saves strings as objects, which only running code could restore."""
    try:
        return _from_numpy(stored[name])
    except ValueError as error:
        if "allow_pickle" not in str(error):
            raise
        return _OBJECTS


def _from_numpy(array: np.ndarray[Any, Any]) -> Any:
    if array.dtype.kind in "US":
        return np.char.decode(array, errors="replace") if array.dtype.kind == "S" else array
    return torch.from_numpy(array.astype(array.dtype.newbyteorder("="), copy=False))


def _split_list(content: Any, signature: Signature) -> list[Any]:
    """A list holds several samples, unless its items make up the arguments of one."""
    if not isinstance(content, list | tuple) or not content:
        return [content]
    arguments = {argument.name.partition(".")[0] for argument in signature.arguments}
    named = (isinstance(item, Mapping) and not arguments.isdisjoint(item) for item in content)
    whole = (len(pytree.tree_leaves(item)) == len(signature.arguments) > 1 for item in content)
    if all(named) or all(whole):
        return list(content)
    leaves = pytree.tree_leaves(content)
    tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
    # A Python number may stand for a scalar tensor.
    has_numbers = len(tensors) < len(leaves) == len(signature.arguments)
    is_one = has_numbers or len(tensors) == len(signature.slots)
    return [content] if is_one and len(content) > 1 else list(content)


def by_argument(
    content: Any, signature: Signature, file: Path, warnings: list[str]
) -> dict[str, Any]:
    leaves = {path_text(path): leaf for path, leaf in pytree.tree_flatten_with_path(content)[0]}
    tensors = [leaf for leaf in leaves.values() if isinstance(leaf, torch.Tensor)]
    names = [argument.name for argument in signature.arguments]
    slot_names = [slot.name for slot in signature.slots]
    is_plain = len(tensors) == len(slot_names) == 1 and leaves.keys().isdisjoint(names)
    if isinstance(content, Mapping) and is_plain:
        given = {slot_names[0]: tensors[0]}
    elif isinstance(content, Mapping):
        unknown = [name for name in leaves if name not in names]
        # Labels and the like may ride along, once every argument is there.
        if unknown and not set(slot_names) <= set(leaves):
            raise InputError(
                f"{file}: the model has no argument '{unknown[0]}'. {suggest(unknown[0], names)}"
            )
        given = {name: leaf for name, leaf in leaves.items() if name in names}
    elif len(leaves) == len(names):
        given = dict(zip(names, leaves.values(), strict=True))
    elif len(tensors) >= len(slot_names):
        given = dict(zip(slot_names, tensors, strict=False))
        if len(leaves) > len(slot_names):
            warnings.append(
                f"{file.name} has values after the model's arguments. They were ignored."
            )
    else:
        raise InputError(
            f"{file} holds {len(leaves)} value(s), but the model takes: {', '.join(names)}."
            " Save one array per argument, under its name, in a .npz file."
        )
    taken = {*map(id, given.values())}
    unused = [name for name, leaf in leaves.items() if id(leaf) not in taken]
    if unused and isinstance(content, Mapping):
        warnings.append(f"These arrays match no argument, and were skipped: {', '.join(unused)}.")
    for name in slot_names:
        if given.get(name) is _OBJECTS or isinstance(given.get(name), np.ndarray):
            raise InputError(f"{file} cannot be read: '{name}' holds no numbers. Save it again.")
    _check_constants(given, signature, file)
    return given


def _check_constants(given: dict[str, Any], signature: Signature, file: Path) -> None:
    for argument in signature.arguments:
        value = given.get(argument.name, argument.constant)
        if argument.dtype is not None or value is argument.constant:
            continue
        if not bool(torch.as_tensor(value == argument.constant).all()):
            raise InputError(
                f"{file}: '{argument.name}' is {value}, but export fixed it at the example's"
                f" {argument.constant!r}. To vary it, make it a tensor, or name an int in 'shapes'."
            )


def _unstack(value: Any, slot: Slot) -> torch.Tensor:
    """One sample, a stack of samples, a longer batch, or one item without its batch axis."""
    tensor = torch.as_tensor(value).detach()
    shape = tuple(tensor.shape)
    if slot.fits(shape):
        return tensor[None]
    if shape and slot.fits(shape[1:]):
        return tensor
    # A first axis that varies may be a length, which cannot be cut into batches.
    is_batch = slot.example.dim() and (len(slot.lengths[0]) == 1 or len(slot.example) == 1)
    batch_size = len(slot.example) if is_batch else 0
    if shape and batch_size and shape[0] % batch_size == 0 and slot.fits((batch_size, *shape[1:])):
        return torch.unflatten(tensor, 0, (shape[0] // batch_size, batch_size))
    return (tensor[None] if slot.fits((1, *shape)) else tensor)[None]


def cast_warning(slot: Slot, stored: torch.dtype) -> str:
    wanted = slot.example.dtype
    scaling = " without scaling" * (wanted.is_floating_point and stored == torch.uint8)
    return (
        f"'{slot.name}' is stored as {dtype_name(stored)}, and was cast to"
        f" {dtype_name(wanted)}{scaling}."
    )


def _warnings(
    given: dict[str, Any], stacks: dict[str, torch.Tensor], signature: Signature, file: Path
) -> Iterator[str]:
    yield from signature.taken_from_the_example(given)
    arguments = {argument.name: argument for argument in signature.arguments}
    for slot in (it for it in signature.slots if it.name in given):
        tensor, first = torch.as_tensor(given[slot.name]), stacks[slot.name][0]
        if isinstance(given[slot.name], torch.Tensor) and tensor.dtype != slot.example.dtype:
            yield cast_warning(slot, tensor.dtype)
        if slot.fits(first.shape):
            yield from misplaced(arguments[slot.name], first)
        if tensor.is_floating_point() and any(it.isnan().any() for it in stacks[slot.name]):
            yield f"'{slot.name}' in {file.name} holds NaN."
