"""Which files of a folder are samples. The others are named."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from opgap.configs.sweep import (
    AUDIO_SUFFIXES,
    INPUT_SUFFIXES,
    RAW_SUFFIX,
    TABLE_SUFFIXES,
    TEXT_SUFFIXES,
)
from opgap.tasks.engine.errors import InputError
from opgap.tasks.engine.samples.raw import is_input_list, items_in_list

_NOTES = re.compile(
    r"(licen[cs]e|copying|notice|read_?me|credits|authors|changelog|requirements)\b", re.IGNORECASE
)
_MOST_NAMED = 8


def search(folder: Path, warnings: list[str]) -> list[Path]:
    """In natural order."""
    found = sorted(_walk(folder, {folder.resolve()}), key=_natural_order)
    files = [it for it in found if _is_readable(it)]
    lists = [*filter(is_input_list, files)]
    listed = {file for it in lists for item in items_in_list(it) for file in item.parts.values()}
    if lists:
        files = [it for it in files if it in lists or it.suffix.lower() != RAW_SUFFIX]
    samples = _without_notes([it for it in files if it not in listed], lists)
    if not samples:
        raise InputError(f"{folder} holds no samples. opgap reads {', '.join(INPUT_SUFFIXES)}.")
    used = {*samples, *listed}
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


def _without_notes(files: Sequence[Path], lists: Collection[Path]) -> list[Path]:
    """Beside other samples, tables and text are notes, and sound is what they were made from."""

    def having(suffixes: Collection[str]) -> list[Path]:
        return [it for it in files if it.suffix.lower() in suffixes and it not in lists]

    texts = [it for it in having(TEXT_SUFFIXES) if not _NOTES.match(it.name)]
    others = having({*INPUT_SUFFIXES} - {*TEXT_SUFFIXES, *TABLE_SUFFIXES, *AUDIO_SUFFIXES})
    written = max(
        texts, having(TABLE_SUFFIXES), key=lambda own: sum(it.stat().st_size for it in own)
    )
    return [*lists, *others] or having(AUDIO_SUFFIXES) or written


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
