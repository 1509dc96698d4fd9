"""Imports the Python file or module that builds a model."""

import importlib
import sys
from pathlib import Path
from types import ModuleType

from opgap.configs.sources import Source, SourceKind
from opgap.tasks.export.errors import ModelError


def import_source(source_text: str, import_path: str) -> ModuleType:
    source = Source.parse(source_text)
    # Bytecode is matched to its source by size and whole seconds, which misses a quick edit.
    sys.dont_write_bytecode = True
    sys.path.insert(0, import_path)
    if source.kind is SourceKind.FILE:
        return _run_file(Path(source.location))
    importlib.invalidate_caches()
    try:
        return importlib.import_module(source.location)
    except ModuleNotFoundError as error:
        if not f"{source.location}.".startswith(f"{error.name}."):
            raise
        raise ModelError(
            f"There is no module '{error.name}'. Install it, or set 'import_path' to the folder"
            f" that holds it (now {import_path})."
        ) from None


def _run_file(path: Path) -> ModuleType:
    package_parts: list[str] = []
    root = path.parent
    while (root / "__init__.py").exists() and root.name.isidentifier():
        package_parts.insert(0, root.name)
        root = root.parent
    # Its neighbours can be imported as from a script, and its package as by `python -m`.
    sys.path[:0] = [str(path.parent), str(root)]
    name = ".".join([*package_parts, path.stem.replace(".", "_")])
    if name in sys.modules:
        name = f"{name}_model"
    module = ModuleType(name)
    module.__file__, module.__package__ = str(path), ".".join(package_parts)
    sys.modules[name] = module
    exec(compile(path.read_bytes(), str(path), "exec", dont_inherit=True), module.__dict__)
    return module
