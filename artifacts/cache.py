"""The folder for what opgap installs, which all stores share."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

import platformdirs
from filelock import FileLock

from opgap.configs.errors import Unavailable

CACHE_VARIABLE = "OPGAP_CACHE"
_READY = "ready"


def cache_path(name: str) -> Path:
    cache = os.environ.get(CACHE_VARIABLE) or platformdirs.user_cache_dir("opgap")
    return Path(cache, name).expanduser().absolute()


def is_filled(folder: Path) -> bool:
    return (folder / _READY).exists()


@contextlib.contextmanager
def in_the_cache(name: str) -> Iterator[tuple[Path, bool]]:
    """A folder, and whether it was once filled to the end. If not, it is empty."""
    folder = cache_path(name)
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{folder}.lock"):
            if not (is_ready := is_filled(folder)):
                shutil.rmtree(folder, ignore_errors=True)
                folder.mkdir()
            yield folder, is_ready
            (folder / _READY).touch()
    except OSError as error:
        raise Unavailable(
            f"Cannot use the cache: {error}. Set {CACHE_VARIABLE} to another folder."
        ) from None
