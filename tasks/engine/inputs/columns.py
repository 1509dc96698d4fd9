"""Which columns of a table are the input, and which is the label."""

import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from opgap.configs.errors import suggest
from opgap.configs.metrics import Columns
from opgap.configs.models import AUDIO_SUFFIXES, IMAGE_SUFFIXES, TENSOR_SUFFIXES
from opgap.configs.paths import resolve_written
from opgap.tasks.engine.inputs.tables import Rows, read_rows
from opgap.tasks.engine.model.errors import InputError
from opgap.tasks.engine.model.items import Item, as_number

LABEL_NAMES = ("label", "labels", "target", "targets", "class", "y", "category", "sentiment")
_TEXT_NAMES = ("text", "sentence", "transcript", "transcription", "prompt", "review", "content")
_ANSWER_NAMES = ("sentence", "passage", "document", "context", "text")
_PAIRS = (
    *((f"{it}1", f"{it}2") for it in ("sentence", "question", "text")),
    *((first, second) for first in ("query", "question") for second in _ANSWER_NAMES),
    ("premise", "hypothesis"),
    ("text", "text_pair"),
    ("text_a", "text_b"),
    ("sentence_a", "sentence_b"),
)
_COUNTERS = ("id", "idx", "index", "column 1", "__index_level_0__")
_FILE_SUFFIXES = (*IMAGE_SUFFIXES, *AUDIO_SUFFIXES, *TENSOR_SUFFIXES)


class NumericInputs(NamedTuple):
    """What a model without a tokenizer takes from a table."""

    arguments: Sequence[str]
    """Their names, if it has several."""
    features: int | None
    """How many values its only argument takes."""


def items_in_table(
    table: Path,
    chosen: Columns,
    has_labels: bool,
    numbers: NumericInputs | None,
    warnings: list[str],
) -> Iterator[Item]:
    rows = read_rows(table)
    names = [*dict.fromkeys(name for row in rows.values() for name in row)]
    names = [name for name in names if any(_has(row.get(name)) for row in rows.values())]
    texts, file, label = _roles(table, rows, names, chosen, has_labels, numbers)
    others = [it for it in names if it != label and not _is_counter(it, rows)]
    if not (texts or file) and (notes := [it for it in others if _holds_words(it, rows)]):
        warnings.append(
            f"These columns of {table.name} are text, and were skipped: {', '.join(notes)}."
        )
        others = [it for it in others if it not in notes]
    if not (inputs := [*texts] or ([file] if file else others)):
        raise InputError(
            f"{table.name} has no column for the model's input. It has: {', '.join(names)}."
        )
    for where, row in rows.items():
        for name in (*inputs, *[label] * bool(label and has_labels)):
            if not _has(row.get(str(name))):
                raise InputError(f"{where} has no '{name}'. Fill it in, or remove the row.")
        answer = row[label] if label and has_labels else None
        if texts:
            own = tuple(str(row[name]) for name in texts)
            yield Item(" | ".join(own), answer, own, table, where=where)
        elif file:
            name, path = _file_in(row[file], table.parent, where)
            yield Item(name, answer, file=path, where=where)
        else:
            yield Item(where, answer, file=table, values={it: row[it] for it in inputs})


def _roles(
    table: Path,
    rows: Rows,
    names: Sequence[str],
    chosen: Columns,
    has_labels: bool,
    numbers: NumericInputs | None,
) -> tuple[Sequence[str], str | None, str | None]:
    """The columns of text, of files and of labels. With neither of the first, values are left."""
    known = {name.casefold(): name for name in names}

    def written(name: str) -> str:
        if name.casefold() not in known:
            raise InputError(f"{table.name} has no column '{name}'. {suggest(name, names)}")
        return known[name.casefold()]

    def only(role: str, candidates: Sequence[str]) -> str | None:
        if len(candidates) > 1:
            pair = f" A pair is written as [{', '.join(candidates[:2])}]." * (role == "text")
            raise InputError(
                f"{table.name}: the {role} could be in {' or '.join(map(repr, candidates))}. Say"
                f" which, as in 'columns: {{{role}: {candidates[0]}}}'.{pair}"
            )
        return candidates[0] if candidates else None

    def called(usual: Sequence[str], among: Sequence[str]) -> list[str]:
        return [name for name in among if name.casefold() in usual]

    texts = [*map(written, chosen.text)]
    wanted = chosen.label if has_labels or str(chosen.label).casefold() in known else None
    file, label = (written(it) if it else None for it in (chosen.file, wanted))
    free = [it for it in names if it not in (*texts, file, label) and not _is_counter(it, rows)]
    first = {it: next(row[it] for row in rows.values() if _has(row.get(it))) for it in free}
    if not (texts or file):
        file = only("file", [it for it in free if _names_a_file(first[it])])
    free = [it for it in free if it != file]
    labels = [label] if label else called(LABEL_NAMES[:2], free) or called(LABEL_NAMES, free)
    if not (texts or file):
        words = [it for it in free if _holds_words(it, rows)]
        if numbers and (values := _value_columns(free, words, labels, numbers)):
            labels = [it for it in labels if it not in values] or words * has_labels
            return (), None, only("label", labels if has_labels else labels[:1])
        words = [it for it in words if it not in labels]
        pairs = ([name for it in pair for name in called([it], words)] for pair in _PAIRS)
        # Among several, a column of sentences stands out from one of class names.
        likely = (
            called(_TEXT_NAMES, words) or [it for it in words if " " in str(first[it])] or words
        )
        texts = next((it for it in pairs if len(it) == 2), [])
        texts = texts or [*filter(None, [only("text", likely)])]
    rest = [it for it in free if it not in texts]
    labels = (
        labels or (called(_TEXT_NAMES, rest) if file else []) or (rest if texts or file else [])
    )
    return texts, file, only("label", labels if has_labels else labels[:1])


def _value_columns(
    free: Sequence[str], words: Sequence[str], labels: Sequence[str], numbers: NumericInputs
) -> list[str]:
    """Empty for a table of text. A column called y is no label if the model needs it."""
    plain = [it for it in free if it not in words and it not in labels]
    # A sentence and its rating are for a tokenizer, which the model will be asked for.
    is_text = len(plain) == 1 and any(it.casefold() in _TEXT_NAMES for it in words)
    if is_text or not plain:
        return []
    also = [it for it in free if it in labels and it.casefold() == "y" and it not in words]
    is_needed = len(plain) + 1 == numbers.features or not {*also}.isdisjoint(numbers.arguments)
    return plain + also * is_needed


def _has(value: Any) -> bool:
    return value is not None and value != ""


def _holds_words(name: str, rows: Rows) -> bool:
    """A column of numbers may have a note in it."""
    texts = [it for row in rows.values() if isinstance(it := row.get(name), str) and it]
    return 2 * sum(as_number(it.replace(",", "")) is None for it in texts) > len(texts)


def _is_counter(name: str, rows: Rows) -> bool:
    """It only numbers the rows."""
    values = [str(row.get(name)) for row in rows.values()]
    is_whole = name != "column 1" or all(it.isdigit() for it in values)
    return name.casefold() in _COUNTERS and is_whole and len({*values}) == len(values) > 2


def _names_a_file(value: Any) -> bool:
    if isinstance(value, dict):
        return not value.keys().isdisjoint(("bytes", "path"))
    return isinstance(value, str) and value.lower().endswith(_FILE_SUFFIXES)


def _file_in(value: Any, folder: Path, where: str) -> tuple[str, Path]:
    """Hugging Face's Parquet files hold a picture or a recording itself, beside its name."""
    name = str(value.get("path") or where) if isinstance(value, dict) else str(value)
    if isinstance(value, dict) and (content := value.get("bytes")):
        suffix = Path(name).suffix.lower() if value.get("path") else ""
        is_sound = content[8:12] == b"WAVE" or content.startswith((b"fLaC", b"OggS", b"ID3"))
        suffix = suffix or (AUDIO_SUFFIXES if is_sound else IMAGE_SUFFIXES)[0]
        if suffix not in _FILE_SUFFIXES:
            raise InputError(f"{where}: opgap does not read {suffix} files. Save it as WAV or PNG.")
        with tempfile.NamedTemporaryFile(suffix=suffix, delete=False) as copy:
            copy.write(content)
        return name, Path(copy.name)
    try:
        return name, resolve_written(name, folder)
    except ValueError as error:
        raise InputError(f"{where}: {error}") from None
