"""The tools that make a stage's result. Another version of any of them makes another result."""

import functools
import platform
from importlib import metadata
from pathlib import Path

from opgap.artifacts.formats import FORMAT
from opgap.artifacts.keys import content_key, digest

_LIBRARIES = ("executorch", "torch", "torchao", "opgap")


def library_versions() -> dict[str, str]:
    return {name: metadata.version(name) for name in _LIBRARIES}


@functools.cache
def toolchain_digest() -> str:
    # The stages' own code too, since a checkout changes without a new version number.
    own_code = digest(file.read_bytes() for file in sorted(Path(__file__).parent.rglob("*.py")))
    return content_key(library_versions(), own_code, FORMAT, platform.machine())
