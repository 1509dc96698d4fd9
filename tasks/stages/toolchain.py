"""The tools that make a stage's result. Another version of any of them makes another result."""

import contextlib
import functools
import inspect
import platform
from importlib import metadata
from pathlib import Path

from opgap.artifacts.formats import FORMAT
from opgap.artifacts.keys import content_key, digest, file_digest
from opgap.configs.targets import BackendTarget
from opgap.tasks.compat.shortcuts.switch import why_no_shortcuts

_LIBRARIES = ("executorch", "torch", "torchao", "opgap")


def library_versions() -> dict[str, str]:
    return {name: metadata.version(name) for name in _LIBRARIES}


def vendor_versions(target: BackendTarget) -> dict[str, str]:
    """Of the target's own packages and files, as far as they are installed."""
    versions = {}
    for name in target.packages:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    for file in filter(Path.is_file, target.vendor_files()):
        versions[file.name] = file_digest(file)
    return versions


def runtime_versions(target: BackendTarget) -> list[str]:
    """Of what runs the program on this machine, and does not change it."""
    files = filter(Path.is_file, target.runtime_files().values())
    return [target.model_dump_json(include={*target.device_options}), *map(file_digest, files)]


def toolchain_digest() -> str:
    # Whoever turns the shortcuts off wants programs that were made without them.
    return content_key(_installed_digest(), bool(why_no_shortcuts()))


@functools.cache
def _installed_digest() -> str:
    # The stages' own code too, since a checkout changes without a new version number.
    own_code = digest(file.read_bytes() for file in sorted(Path(__file__).parents[1].rglob("*.py")))
    return content_key(library_versions(), own_code, FORMAT, platform.machine())


def backend_digest(target: BackendTarget) -> str:
    """With the package that describes it, if that is a plug-in's, and the vendor's versions."""
    file = Path(inspect.getfile(type(target)))
    is_package = "." in type(target).__module__
    code = digest(
        it.read_bytes() for it in (sorted(file.parent.glob("*.py")) if is_package else [file])
    )
    return content_key(code, target.lowering_options(), vendor_versions(target))
