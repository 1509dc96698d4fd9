"""Where a command writes files for the user."""

import itertools
import re
from pathlib import Path

from opgap.configs.errors import ConfigError

_LONGEST_NAME = 120


def file_name(text: str) -> str:
    return re.sub(r"[^\w.-]+", "-", text).strip("-.")[:_LONGEST_NAME]


def new_folder(given: Path | None, default: str) -> Path:
    """One that holds nothing, so that nothing is overwritten. It is not made yet."""
    if given is None:
        numbered = (f"{file_name(default)}{f'-{n}' * (n > 1)}" for n in itertools.count(1))
        return next(Path(name) for name in numbered if not Path(name).exists())
    if given.exists() and (not given.is_dir() or any(given.iterdir())):
        raise ConfigError(f"--output: '{given}' is in use. Give a new or empty folder.")
    return given


def output_file(name: str | None, option: str) -> Path | None:
    """Emptied now, so that an earlier run's results cannot pass for those of one that fails."""
    if name is None:
        return None
    try:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(b"")
    except OSError as error:
        raise ConfigError(f"{option}: cannot write '{name}': {error.strerror}.") from None
    return Path(name)
