"""Finds a path that was written on another system."""

import os
import unicodedata
from pathlib import Path

from opgap.configs.errors import suggest


def resolve_written(text: str, folder: Path) -> Path:
    """The absolute path of what has to exist. Raises ValueError, in words for the user."""
    try:
        os.fsencode(text)
        path = folder / Path(text).expanduser()
        if not path.exists():
            path = _follow(folder / Path(text.replace("\\", "/")).expanduser(), text, folder)
        return path.parent.resolve() / path.name
    except UnicodeEncodeError:
        raise ValueError(f"this locale has no way to spell '{text}'. Set PYTHONUTF8=1.") from None
    except (OSError, RuntimeError) as error:
        raise ValueError(f"cannot read '{text}': {error}.") from None


def _follow(path: Path, text: str, folder: Path) -> Path:
    """Windows and macOS ignore letter case, and macOS stores an accent apart from its letter."""
    found = Path(path.anchor)
    for part in path.parts[bool(path.anchor) :]:
        if (found / part).exists():
            found /= part
            continue
        beside = [entry.name for entry in found.glob("*")]
        alike = [name for name in beside if _composed(name).lower() == _composed(part).lower()]
        alike = [name for name in alike if _composed(name) == _composed(part)] or alike
        if len(alike) > 1:
            choices = " and ".join(f"'{name}'" for name in sorted(alike))
            raise ValueError(f"'{text}' could mean {choices}. Write the one you mean exactly.")
        # A broken link is listed too.
        if not (alike and (found / alike[0]).exists()):
            hint = suggest(part, set(beside) - {part})
            hint = hint if hint.startswith("Did") else f"Paths are relative to {folder}."
            raise ValueError(f"'{text}' does not exist. {hint}")
        found /= alike[0]
    return found


def _composed(name: str) -> str:
    return unicodedata.normalize("NFC", name)
