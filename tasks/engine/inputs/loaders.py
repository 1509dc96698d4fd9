"""Samples from the user's own function, which returns an iterable, a Dataset or a DataLoader."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from opgap.configs.models import ModelConfig
from opgap.configs.sources import Source
from opgap.tasks.compat.pytorch import pytree
from opgap.tasks.engine.inputs.tensor_files import by_argument, read_arrays
from opgap.tasks.engine.inputs.tensor_labels import take_labels
from opgap.tasks.engine.model.boxes import Boxes, true_boxes
from opgap.tasks.engine.model.errors import InputError
from opgap.tasks.engine.model.failing import naming_the_line
from opgap.tasks.engine.model.items import Batch, Item, batches
from opgap.tasks.engine.model.signature import Signature
from opgap.tasks.engine.model.state import seed_everything
from opgap.tasks.engine.model.user_code import function_in, import_source


class _Part(NamedTuple):
    given: dict[str, Any]
    labels: Any
    rows: int | None = None
    """If not all of them are its own."""


def read_loader(
    item: Item, model: ModelConfig, signature: Signature, warnings: list[str], has_labels: bool
) -> Iterator[Batch]:
    def part_of(element: Any) -> _Part:
        content, labels = _split(element, model, signature)
        if not any(map(torch.is_tensor, pytree.tree_leaves(content))):
            raise InputError(
                f"{item.name} gives {type(element).__name__} with no tensor or array. It has to"
                " give the model's inputs, or (inputs, label)."
            )
        given = by_argument(content, signature, item.file, warnings)
        if (
            has_labels
            and labels is not None
            and any(it.kind == "map" for it in model.metrics.values())
        ):
            labels = _boxes_in(labels, item)
        return _Part(given, labels if has_labels else None)

    done, parts = 0, map(part_of, _elements(Source.parse(str(item.file)), model))
    for given, labels, rows in _in_batches(parts, signature):
        for tensors, items in read_arrays(given, labels, item, done, model, signature, warnings):
            done += len(items[:rows])
            yield Batch(tensors, items[:rows])
    if not done:
        raise InputError(f"{item.name} gives no samples.")


def _boxes_in(labels: Any, item: Item) -> list[Boxes]:
    try:
        return true_boxes(labels)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(
            f"{item.name} gives a label with no boxes ({error}). Give COCO's annotations, a dict"
            " with 'boxes' and 'labels', or rows of x1, y1, x2, y2 and class."
        ) from None


def _elements(source: Source, model: ModelConfig) -> Iterator[Any]:
    # So that a loader which shuffles gives the same samples every night.
    seed_everything()
    with naming_the_line():
        made = function_in(import_source(str(source), str(model.import_path)), source)()
        if isinstance(made, Iterable) and not isinstance(made, Mapping | str):
            yield from made
        elif hasattr(made, "__len__") and not isinstance(made, Mapping | str):
            yield from (made[at] for at in range(len(made)))
        else:
            raise InputError(
                f"{source.function}() returned {type(made).__name__}. It has to return a list, a"
                " Dataset or a DataLoader, or yield each sample."
            )


def _split(element: Any, model: ModelConfig, signature: Signature) -> tuple[Any, Any]:
    """The inputs as tensors, and their labels or None."""
    element = _plain(element)
    is_pair = isinstance(element, tuple) and len(element) == 2
    is_nested = is_pair and isinstance(element[0], tuple | dict)
    if is_nested and len(pytree.tree_leaves(element[0])) >= len(signature.slots):
        return element[0], element[1]
    return take_labels(element, model.columns.label, signature)


def _plain(value: Any) -> Any:
    """A DataLoader makes lists of tuples, and a tokenizer returns a mapping of its own."""
    if isinstance(value, Mapping):
        return {name: _plain(it) for name, it in value.items()}
    if isinstance(value, tuple | list):
        return tuple(map(_plain, value))
    is_numeric = isinstance(value, np.ndarray) and value.dtype.kind in "biuf"
    return torch.tensor(value.copy()) if is_numeric else value


def _in_batches(parts: Iterator[_Part], signature: Signature) -> Iterable[_Part]:
    """Of the model's size, where all its arguments have one fixed batch of several rows."""
    sizes = {it.lengths[0] if it.example.dim() > 1 else range(0) for it in signature.slots}
    size = next(iter(sizes), range(0))
    if len(sizes) != 1 or len(size) != 1 or size[0] == 1:
        return parts
    rows = itertools.chain.from_iterable(_rows(it, signature) for it in parts)
    return (_stacked(full, len(own)) for full, own in batches(rows, size[0]))


def _rows(part: _Part, signature: Signature) -> Iterator[_Part]:
    slots = [it for it in signature.slots if it.name in part.given]
    tensors = {it.name: torch.as_tensor(part.given[it.name]) for it in slots}
    if any(tensors[it.name].dim() < it.example.dim() for it in slots):
        is_boxes = isinstance(part.labels, list) and isinstance(part.labels[0], Boxes)
        yield _Part(tensors, part.labels[0] if is_boxes else part.labels)
        return
    count = min(map(len, tensors.values()))
    for at in range(count):
        has_each = np.shape(part.labels)[:1] == (count,)
        row = {name: it[at] for name, it in tensors.items()}
        yield _Part(row, part.labels[at] if has_each else part.labels)


def _stacked(rows: list[_Part], own: int) -> _Part:
    given = {name: torch.stack([it.given[name] for it in rows]) for name in rows[0].given}
    return _Part(given, None if rows[0].labels is None else [it.labels for it in rows], own)
