"""Imports the Python file or module that builds a model, and keeps a copy for later stages."""

import contextlib
import importlib
import inspect
import io
import sys
import sysconfig
import tempfile
import zipfile
from collections.abc import Collection, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle

from opgap.artifacts.facts import UserCode
from opgap.artifacts.files import USER_CODE
from opgap.configs.errors import suggest
from opgap.configs.sources import Source, SourceKind
from opgap.tasks.engine.model.custom_operators import defining_modules
from opgap.tasks.engine.model.errors import ModelError
from opgap.tasks.engine.model.script_operators import definitions_in_script

_OF_SCRIPT = "operators_of_the_script"
_LIBRARIES = ("torch", "torchao", "executorch")
LIBRARY_FOLDERS = (
    *(f"{sysconfig.get_path(name)}/" for name in ("stdlib", "purelib", "platlib")),
    *(f"{entry}/" for entry in sys.path if entry.endswith(("site-packages", "dist-packages"))),
)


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


def function_in(module: ModuleType, source: Source) -> Any:
    function = getattr(module, source.function, None)
    if not callable(function):
        functions = (name for name, value in vars(module).items() if inspect.isfunction(value))
        raise ModelError(
            f"{source.location} has no function '{source.function}'."
            f" {suggest(source.function, functions)}"
        )
    return function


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


def own_modules() -> Iterator[tuple[str, ModuleType]]:
    """Those that were imported from outside the environment."""
    for name, module in list(sys.modules.items()):
        file = vars(module).get("__file__") if isinstance(module, ModuleType) else None
        if not file or not file.endswith(".py") or name.partition(".")[0] in ("opgap", "__main__"):
            continue
        if Path(file).is_absolute() and not file.startswith(LIBRARY_FOLDERS):
            yield name, module


def pickle_with_code(value: object, pickler: type = cloudpickle.Pickler) -> bytes:
    """With the user's own classes and functions, which another process may be unable to import."""
    own = {
        it.__name__: it for name, it in own_modules() if name.partition(".")[0] not in _LIBRARIES
    }
    with contextlib.ExitStack() as undo, io.BytesIO() as file:
        for name in (own.keys() & sys.modules.keys()) - cloudpickle.list_registry_pickle_by_value():
            cloudpickle.register_pickle_by_value(own[name])
            undo.callback(cloudpickle.unregister_pickle_by_value, own[name])
        pickler(file).dump(value)
        return file.getvalue()


def save_user_code(
    source_text: str, import_path: str, folder: Path, is_rerun: bool, operators: Collection[str]
) -> UserCode:
    """If it `is_rerun`, later stages import the source's own file again."""
    location = Source.parse(source_text).location
    defining, modules = location, [*defining_modules(operators)]
    with zipfile.ZipFile(folder / USER_CODE, "w") as archive:
        for name, module in own_modules():
            inside = name.replace(".", "/")
            inside += "/__init__.py" if hasattr(module, "__path__") else ".py"
            # A ZipInfo has a fixed date, so the same code gives the same archive.
            archive.writestr(zipfile.ZipInfo(inside), Path(str(module.__file__)).read_bytes())
            defining = name if module.__file__ == location else defining
        if "__main__" in modules:
            archive.writestr(
                zipfile.ZipInfo(f"{_OF_SCRIPT}.py"), definitions_in_script(min(operators))
            )
            modules = [*(it for it in modules if it != "__main__"), _OF_SCRIPT]
    return UserCode(
        module=defining * is_rerun,
        source=source_text,
        import_path=import_path,
        defining_modules=tuple(modules),
    )


def import_saved_code(code: UserCode, archive: Path) -> None:
    """From the copy, which every machine can reach, and which no later edit changes."""
    folder = tempfile.mkdtemp()
    with zipfile.ZipFile(archive) as copy:
        copy.extractall(folder)
    sys.path.insert(0, folder)
    try:
        for name in filter(None, (code.module, *code.defining_modules)):
            importlib.import_module(name)
    except OSError:
        # As it is imported, it opens some file that lies beside the original.
        sys.path.remove(folder)
        sys.path.insert(0, code.import_path)
        if code.module:
            import_source(code.source, code.import_path)
        for name in code.defining_modules:
            importlib.import_module(name)
