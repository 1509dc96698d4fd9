"""Turns labels as people write them into the numbers that a model gives, and stores them."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from opgap.artifacts.files import ITEMS, LABELS, SCORERS
from opgap.artifacts.formats import FORMAT
from opgap.artifacts.migrations import unpickle
from opgap.artifacts.tables.parquet import write_rows
from opgap.artifacts.tables.rows import ItemRow
from opgap.artifacts.tables.tensors import TensorWriter
from opgap.configs.errors import suggest
from opgap.configs.models import ModelConfig
from opgap.configs.sources import Source
from opgap.tasks.engine.model.boxes import Boxes
from opgap.tasks.engine.model.errors import InputError, ModelError
from opgap.tasks.engine.model.items import Item, as_number
from opgap.tasks.engine.model.loaded import LoadedApp
from opgap.tasks.engine.model.user_code import function_in, import_source, pickle_with_code
from opgap.tasks.graphs.tensors import write_sequence

_TRUTHS = {"false": 0, "no": 0, "true": 1, "yes": 1}


@dataclass(frozen=True)
class Scorers:
    """As it is stored."""

    functions: Mapping[str, Callable[..., Any]]
    """The user's own, by their sources."""
    tokenizer: Any
    classes: Sequence[str]
    are_classes_guessed: bool
    padding: int | None
    """The token that fills up a text."""
    format: int = FORMAT

    @staticmethod
    def read(file: Path) -> "Scorers":
        scorers: Scorers = unpickle(file.read_bytes(), "The stored metric")
        return scorers


def numbered_folders(
    model: ModelConfig, app: LoadedApp, samples: Sequence[Sequence[Item]]
) -> list[str]:
    """In ImageFolder's order, if the classes are folders whose numbers say another."""
    items, method = [it for own in samples for it in own], next(iter(app.methods.values()))
    names = sorted({it.label for it in items if it.is_in_class_folder})
    is_open = not (model.classes or method.classes) and all(map(str.isdecimal, names))
    return names if is_open and [*map(int, names)] != [*range(len(names))] else []


def store_labels(
    folder: Path,
    model: ModelConfig,
    app: LoadedApp,
    samples: Sequence[Sequence[Item]],
    in_sorted_order: bool = False,
) -> None:
    """`in_sorted_order` takes numbers for names too."""
    method, items = next(iter(app.methods.values())), [it for own in samples for it in own]
    is_speech = any(it.kind == "wer" for it in model.metrics.values())
    # Only a table has transcripts. A folder is named after a speaker.
    labelled = [it for it in items if it.label is not None and (it.where or not is_speech)]
    _require_labels(model, items, labelled)
    classes = [[name] for name in model.classes] or method.classes
    names = [it.label for it in labelled if isinstance(it.label, str) and not is_speech]
    is_guess = not classes and 2 * sum(_number(name) is None for name in names) > len(names)
    is_guess = is_guess or in_sorted_order
    # As torchvision's ImageFolder and scikit-learn's LabelEncoder do.
    classes = [[name] for name in sorted({*names})] if is_guess else classes
    numbers = _numbers_by_name(classes)
    with TensorWriter(folder / LABELS) as writer:
        for number, own in enumerate(samples if labelled and not is_speech else ()):
            write_sequence(writer, "input", number, [_encoded(it, numbers) for it in own])
    rows = [
        ItemRow(number, it.name, str(it.label) if is_speech and labelled else None)
        for number, own in enumerate(samples)
        for it in own
    ]
    write_rows(folder / ITEMS, ItemRow, rows)
    if is_speech and method.tokenizer is None:
        raise ModelError("A word error rate needs the model's 'tokenizer', to read its outputs.")
    functions = {
        it: function_in(import_source(it, str(model.import_path)), Source.parse(it))
        for it in filter(None, (metric.function for metric in model.metrics.values()))
    }
    padding = method.tokenizer.pad_token_id if any(item.texts for item in items) else None
    shown = [names[0].partition(",")[0] for names in classes]
    scorers = Scorers(functions, method.tokenizer if is_speech else None, shown, is_guess, padding)
    (folder / SCORERS).write_bytes(pickle_with_code(scorers))


def _require_labels(model: ModelConfig, items: Sequence[Item], labelled: Sequence[Item]) -> None:
    needing = [
        name for name, it in model.metrics.items() if it.built_in and it.built_in.needs_labels
    ]
    if needing and not labelled:
        raise InputError(
            f"{needing[0]} needs labels, and the inputs have none. Give a table with a column"
            " 'label', a folder for each class, or an array 'labels' beside the tensors. Or use"
            " top1_agreement, which needs none."
        )
    if any(it.kind == "map" for it in model.metrics.values()) and not all(
        isinstance(it.label, Boxes) for it in labelled
    ):
        raise InputError("map takes its boxes from a loader, as in 'inputs: data.py:samples'.")
    if labelled and (bare := next((it for it in items if it.label is None), None)):
        raise InputError(f"{bare.name} has no label, though others do. Label it, or remove it.")


def _numbers_by_name(classes: Sequence[Sequence[str]]) -> dict[str, list[int]]:
    """A whole name comes before a part of one, such as 'tench' of 'tench, Tinca tinca'."""
    whole, parts = defaultdict(list), defaultdict(list)
    for number, names in enumerate(classes):
        for name in names:
            whole[_plain(name)].append(number)
            for part in {*map(_plain, name.split(","))}:
                parts[part].append(number)
    return {**parts, **whole}


def _encoded(item: Item, numbers: Mapping[str, Sequence[int]]) -> torch.Tensor:
    label, where = item.label, item.where or item.name
    if isinstance(label, Boxes):
        return label.rows
    if isinstance(label, torch.Tensor):
        # Classes may be called by other numbers, as when they count from 1.
        is_named = label.numel() == 1 and _plain(f"{label.item():g}") in numbers
        return _encoded(replace(item, label=label.item()), numbers) if is_named else label
    if isinstance(label, list | tuple | np.ndarray):
        parts = [_encoded(Item(item.name, it, where=item.where), numbers) for it in label]
        return torch.stack(parts) if parts else torch.empty(0)
    found = numbers.get(_plain(f"{label:g}" if isinstance(label, float) else str(label)), ())
    if len(found) > 1:
        raise InputError(f"{where}: '{label}' names the classes {found}. Give its number.")
    number = found[0] if found else _number(label)
    if number is None:
        raise InputError(
            f"{where}: the model has no class '{label}'. {suggest(_plain(str(label)), numbers)}"
            " To name its classes yourself, list them in 'classes'."
        )
    return torch.tensor(int(number) if float(number).is_integer() else number)


def _number(label: Any) -> float | None:
    return _TRUTHS.get(str(label).lower(), as_number(label))


def _plain(name: str) -> str:
    return " ".join(name.casefold().replace("_", " ").split())
