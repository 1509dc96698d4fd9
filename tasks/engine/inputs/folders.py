"""Which files of a folder are samples. The others are named."""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from opgap.configs.models import (
    AUDIO_SUFFIXES,
    INPUT_SUFFIXES,
    RAW_SUFFIX,
    TABLE_SUFFIXES,
    TEXT_SUFFIXES,
)
from opgap.tasks.engine.inputs.raw import is_input_list, items_in_list
from opgap.tasks.engine.model.errors import InputError

_NOTES = re.compile(
    r"(?<![a-z])(licen[cs]es?|copying|notice|read_?me|credits|authors|changelog|requirements)"
    r"(?![a-z])",
    re.IGNORECASE,
)
_MOST_NAMED = 8


def search(folder: Path, warnings: list[str]) -> list[Path]:
    """In natural order."""
    found = sorted(_walk(folder, {folder.resolve()}), key=_natural_order)
    files = [it for it in found if _is_readable(it)]
    samples = _without_notes(files) or (files if files == found else [])
    listed = {file for it in filter(is_input_list, samples) for file in _listed(it)}
    if not samples:
        others = f", only {_named([it.relative_to(folder) for it in found])}" * bool(found)
        raise InputError(
            f"{folder} holds no samples{others}. opgap reads {', '.join(INPUT_SUFFIXES)}."
        )
    used = {*samples, *(it for it in found if Path(os.path.normpath(it)) in listed)}
    if skipped := [it.relative_to(folder) for it in found if it not in used]:
        print(f"Skipped in {folder}:", *skipped, sep="\n  ")
        warnings.append(f"These files in {folder.name or folder} were skipped: {_named(skipped)}.")
    return samples


def _walk(folder: Path, above: Collection[Path]) -> Iterator[Path]:
    """Links are followed. A hidden folder, and a link that leads back up, stay closed."""
    for path in folder.iterdir():
        if path.is_dir() and not _is_hidden(path) and path.resolve() not in above:
            yield from _walk(path, {*above, path.resolve()})
        else:
            yield path


def _is_hidden(path: Path) -> bool:
    return path.name.startswith((".", "__MACOSX"))


def _is_readable(path: Path) -> bool:
    return path.suffix.lower() in INPUT_SUFFIXES and path.is_file() and not _is_hidden(path)


def _without_notes(files: Sequence[Path]) -> list[Path]:
    """Beside other samples, tables and text are notes, and .raw files and sound are copies."""
    lists = [*filter(is_input_list, files)]

    def having(*suffixes: str) -> list[Path]:
        return [it for it in files if it.suffix.lower() in suffixes and it not in lists]

    lesser = {*TEXT_SUFFIXES, *TABLE_SUFFIXES, *AUDIO_SUFFIXES, RAW_SUFFIX}
    texts = [it for it in having(*TEXT_SUFFIXES) if not _NOTES.search(it.name)]
    return (
        having(*{*INPUT_SUFFIXES} - lesser)
        # The same list often comes twice, with the host's paths and with the phone's.
        or [*{_listed(it): it for it in lists}.values()]
        or having(RAW_SUFFIX)
        or having(*AUDIO_SUFFIXES)
        or max(texts, having(*TABLE_SUFFIXES), key=lambda own: sum(it.stat().st_size for it in own))
    )


def _listed(file: Path) -> frozenset[Path]:
    return frozenset(part for item in items_in_list(file) for part in item.parts.values())


def _named(files: Sequence[Path]) -> str:
    by_suffix = defaultdict(list)
    for file in files:
        by_suffix[file.suffix.lower()].append(str(file))
    return ", ".join(
        ", ".join(names[:_MOST_NAMED])
        + f" and {len(names) - _MOST_NAMED:,} more {suffix} files that the export's log lists"
        * (len(names) > _MOST_NAMED)
        for suffix, names in by_suffix.items()
    )


def _natural_order(file: Path) -> list[int | str]:
    parts = re.split(r"([0-9]+)", str(file))
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]
