"""Writes the steps of a lowering as source, for scripts that run without opgap."""

import ast
import functools
import importlib.util
import inspect
import re
import symtable
import sys
import textwrap
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

from opgap.configs.errors import SettingError
from opgap.tasks.backends.lowering import Step


class StepSource:
    """Collects the definitions and imports that the steps which it is asked to call rely on."""

    def __init__(self, given: Collection[str] = ()) -> None:
        """The caller defines the `given` names itself."""
        self._given, self._seen = given, set[tuple[str, str]]()
        self.used: set[str] = set()
        """Those of them that something needs."""
        self._imports: list[str] = []
        self._definitions: list[str] = []
        self.files: dict[str, bytes] = {}
        """The bytes and files among the steps' keywords, which a script reads from beside it."""

    def call(self, step: Step, *arguments: str) -> str:
        function, options = getattr(step, "func", step), getattr(step, "keywords", {})
        if not self._include(function.__module__, function.__qualname__):
            raise SettingError(f"The step {function.__qualname__} is no top-level function.")
        words = [*arguments, *(f"{name}={self._literal(value)}" for name, value in options.items())]
        return f"{function.__name__}({', '.join(words)})"

    def define(self, value: Any) -> None:
        """A top-level function or class."""
        self._include(value.__module__, value.__name__)

    def method(self, function: Callable[..., Any]) -> str:
        """The source of a static one, indented for a class."""
        (statement,) = ast.parse(textwrap.dedent(inspect.getsource(function))).body
        return textwrap.indent(self._with_its_names(function.__module__, _bare(statement)), " " * 4)

    def take(self) -> str:
        """What the calls since the last time need to stand before them."""
        imports = sorted(set(self._imports), key=lambda line: (line.startswith("from"), line))
        paragraphs = ["\n".join(imports), *self._definitions]
        self._imports, self._definitions = [], []
        return "\n\n\n".join(filter(None, paragraphs))

    def _literal(self, value: Any) -> str:
        if isinstance(value, bytes):
            self.files[name := f"step{len(self.files)}.pickle"] = value
            return f'(FOLDER / "{name}").read_bytes()'
        if isinstance(value, Path):
            self.files[value.name] = value.read_bytes()
            return f'FOLDER / "{value.name}"'
        if isinstance(value, list):
            return f"[{', '.join(map(self._literal, value))}]"
        return repr(value)

    def _include(self, module: str, name: str) -> bool:
        """False for a name that the module does not bind, such as a built-in one."""
        if name in self._given:
            self.used.add(name)
            return True
        statement = _bindings(module).get(name)
        if statement is None or (module, name) in self._seen:
            return statement is not None
        self._seen.add((module, name))
        origin = ""
        if isinstance(statement, ast.ImportFrom):
            written = "." * statement.level + (statement.module or "")
            origin = importlib.util.resolve_name(written, sys.modules[module].__package__)
        if origin.partition(".")[0] in ("opgap", module.partition(".")[0]):
            if not self._include(origin, name):
                self._include(vars(sys.modules[module])[name].__module__, name)
        elif isinstance(statement, ast.Import | ast.ImportFrom):
            self._imports.append(ast.unparse(statement))
        else:
            self._definitions.append(self._with_its_names(module, statement))
        return True

    def _with_its_names(self, module: str, statement: ast.stmt) -> str:
        text = ast.unparse(statement)
        for used in dict.fromkeys(it.get_name() for it in globals_in(text)):
            value = vars(sys.modules[module]).get(used)
            if inspect.ismodule(value) and value.__name__.startswith("opgap."):
                for name in re.findall(rf"\b{used}\.(\w+)", text):
                    self._include(value.__name__, name)
                text = re.sub(rf"\b{used}\.(?=\w)", "", text)
            else:
                self._include(module, used)
        return text


@functools.cache
def _bindings(module: str) -> dict[str, ast.stmt]:
    """The top-level statement that binds each name, without annotations or other names."""
    found: dict[str, ast.stmt] = {}
    for statement in map(_bare, ast.parse(inspect.getsource(sys.modules[module])).body):
        if isinstance(statement, ast.Import | ast.ImportFrom):
            for alias in statement.names:
                alone = type(statement)(**{**vars(statement), "names": [alias]})
                found[alias.asname or alias.name.partition(".")[0]] = alone
        elif isinstance(statement, ast.FunctionDef | ast.ClassDef):
            found[statement.name] = statement
        elif isinstance(statement, ast.Assign | ast.AnnAssign):
            names = (node for node in ast.walk(statement) if isinstance(node, ast.Name))
            found.update((it.id, statement) for it in names if isinstance(it.ctx, ast.Store))
    return found


def _bare(statement: ast.stmt) -> ast.stmt:
    for node in ast.walk(statement):
        if isinstance(node, ast.arg | ast.FunctionDef):
            vars(node).update(annotation=None, returns=None)
    return statement


def globals_in(source: str) -> Iterator[symtable.Symbol]:
    """Without a function's own variables."""

    def within(scope: symtable.SymbolTable) -> Iterator[symtable.Symbol]:
        yield from (symbol for symbol in scope.get_symbols() if symbol.is_global())
        for inner in scope.get_children():
            yield from within(inner)

    return within(symtable.symtable(source, "source", "exec"))
