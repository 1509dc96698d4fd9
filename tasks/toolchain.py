"""The tools that make a stage's result. Another version of any of them makes another result."""

import contextlib
import functools
import platform
from importlib import metadata
from pathlib import Path

from opgap.artifacts.formats import FORMAT
from opgap.artifacts.keys import content_key, digest, file_digest
from opgap.configs.targets import Target

_LIBRARIES = ("executorch", "torch", "torchao", "opgap")


def library_versions() -> dict[str, str]:
    return {name: metadata.version(name) for name in _LIBRARIES}


def vendor_versions(target: Target) -> dict[str, str]:
    """Of the target's own packages and files, as far as they are installed."""
    versions = {}
    for name in target.packages:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    for file in filter(Path.is_file, target.vendor_files()):
        versions[file.name] = file_digest(file)
    return versions


def runtime_versions(target: Target) -> list[str]:
    """Of what runs the program on this machine, and does not change it."""
    library = target.runtime_library
    driver = target.model_dump(include={"driver"}).values()
    return [*map(str, driver), *([file_digest(library)] if library and library.is_file() else [])]


@functools.cache
def toolchain_digest() -> str:
    # The stages' own code too, since a checkout changes without a new version number.
    own_code = digest(file.read_bytes() for file in sorted(Path(__file__).parent.rglob("*.py")))
    return content_key(library_versions(), own_code, FORMAT, platform.machine())
