"""The labels that lie beside the inputs in a file of tensors."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from opgap.tasks.engine.inputs.columns import LABEL_NAMES
from opgap.tasks.engine.model.errors import InputError
from opgap.tasks.engine.model.items import Item
from opgap.tasks.engine.model.signature import Signature, Tensors


def take_labels(content: Any, name: str | None, signature: Signature) -> tuple[Any, Any]:
    """The rest, and the labels or None: under a name, or as the last of a tuple."""
    if isinstance(content, Mapping):
        arguments = {argument.name for argument in signature.arguments}
        usual = (it for it in content if str(it).lower() in LABEL_NAMES and it not in arguments)
        key = name or next(usual, None)
        if key in content and len(content) > 1:
            return {it: value for it, value in content.items() if it != key}, content[key]
    elif isinstance(content, tuple | list) and len(content) == len(signature.slots) + 1:
        *inputs, last = content
        # A list may as well hold one sample more than the model has arguments.
        is_sample = isinstance(content, list) and _kind(last) == _kind(inputs[0])
        if not is_sample and all(isinstance(it, torch.Tensor) for it in inputs):
            return tuple(inputs), last
    return content, None


def items_of(file: Item, samples: Sequence[Tensors], labels: Any, first: int) -> list[list[Item]]:
    """Of each sample, one for each row of its batch."""
    rows = [len(it[0]) if it and it[0].dim() > 1 else 1 for it in samples]
    count, each = sum(rows), [file.label] * sum(rows)
    if labels is not None:
        labels = (
            labels if isinstance(labels, torch.Tensor | list | tuple) else np.atleast_1d(labels)
        )
        each = [*labels] if getattr(labels, "ndim", 1) else [labels]
        if len(each) == len(samples) != count and all(np.ndim(it) for it in each):
            each = [label for batch in each for label in batch]
        each = [labels] if count == 1 and len(each) > 1 else each
        if len(each) != count:
            raise InputError(
                f"{file.file} has {len(each)} labels for {count} inputs. Give one each."
            )
    names = (
        f"{file.name}[{first + at}]" if first or count > 1 else file.name for at in range(count)
    )
    in_folder = file.is_in_class_folder and labels is None
    items = map(partial(Item, is_in_class_folder=in_folder), names, each)
    return [[next(items) for _ in range(size)] for size in rows]


def _kind(value: Any) -> object:
    return (value.dtype, value.dim()) if isinstance(value, torch.Tensor) else type(value)
