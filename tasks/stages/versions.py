"""The tools that make a stage's result. Another version of any of them makes another result."""

import functools
import inspect
import platform
from importlib import metadata
from pathlib import Path

from opgap.artifacts.formats import FORMAT
from opgap.artifacts.keys import content_key, digest, file_digest
from opgap.configs.backend_target import BackendTarget
from opgap.tasks.compat.shortcuts.switch import why_no_shortcuts
from opgap.tasks.workers.toolchain import Toolchain


def library_versions(toolchain: Toolchain | None = None) -> dict[str, str]:
    return {**(toolchain or Toolchain.own()).versions, "opgap": metadata.version("opgap")}


def vendor_versions(target: BackendTarget, toolchain: Toolchain) -> dict[str, str]:
    """Of the target's own packages and files, as far as they are installed."""
    versions = {name: found for name in target.packages if (found := toolchain.version(name))}
    for file in filter(Path.is_file, target.vendor_files()):
        versions[file.name] = file_digest(file)
    return versions


def runtime_versions(target: BackendTarget) -> list[str]:
    """Of what runs the program on this machine, and does not change it."""
    files = filter(Path.is_file, target.runtime_files().values())
    return [target.model_dump_json(include={*target.device_options}), *map(file_digest, files)]


def toolchain_digest(toolchain: Toolchain) -> str:
    # Whoever turns the shortcuts off wants programs that were made without them.
    has_shortcuts = not why_no_shortcuts(toolchain.versions)
    return content_key(toolchain.digest, _own_digest(), has_shortcuts)


@functools.cache
def _own_digest() -> str:
    # The stages' own code too, since a checkout changes without a new version number.
    own_code = digest(file.read_bytes() for file in sorted(Path(__file__).parents[1].rglob("*.py")))
    return content_key(metadata.version("opgap"), own_code, FORMAT, platform.machine())


def backend_digest(target: BackendTarget, toolchain: Toolchain) -> str:
    """With the package that describes it, if that is a plug-in's, and the vendor's versions."""
    file = Path(inspect.getfile(type(target)))
    is_package = "." in type(target).__module__
    code = digest(
        it.read_bytes() for it in (sorted(file.parent.glob("*.py")) if is_package else [file])
    )
    return content_key(code, target.lowering_options(), vendor_versions(target, toolchain))
