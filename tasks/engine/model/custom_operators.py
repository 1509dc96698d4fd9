"""Where a program's custom operators come from, so that another process can have them too."""

import ast
import os
import re
import symtable
import sys
from collections.abc import Collection, Iterable, Iterator
from itertools import chain
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch.export import ExportedProgram

from opgap.tasks.compat.pytorch import definition_of
from opgap.tasks.engine.model.errors import ModelError
from opgap.tasks.graphs.operators import call_nodes

_BUILT_IN_NAMESPACES = ("aten", "prims", "higher_order", "quantized_decomposed", "torchao")
_REGISTERING = re.compile(r"(custom_op|Library|define|impl\w*|register_\w+)\b")
_PYTHON_FILE = re.compile(r"(/[^\n:]*\.py):\d+")


def custom_operators(program: ExportedProgram) -> set[str]:
    targets: Iterable[Any] = (node.target for node in call_nodes(program.graph_module))
    return {
        it.name() for it in targets if getattr(it, "namespace", "aten") not in _BUILT_IN_NAMESPACES
    }


def defining_modules(operators: Iterable[str]) -> tuple[str, ...]:
    files, names = set[str](), set[str]()
    for operator in operators:
        places, module = definition_of(operator)
        files.update(_PYTHON_FILE.findall(places))
        names.update(filter(None, [module]))
    modules = (it for it in list(sys.modules.items()) if isinstance(it[1], ModuleType))
    names.update(name for name, module in modules if vars(module).get("__file__") in files)
    return tuple(sorted(name for name in names if name.partition(".")[0] not in ("torch", "opgap")))


def definitions_in_script(operators: Collection[str]) -> str:
    """The script's top-level statements that define them, with those that these rely on."""
    body = ast.parse(Path(str(sys.modules["__main__"].__file__)).read_bytes()).body
    words = {
        part for it in operators for part in (it.partition(".")[0], *re.split(r"::|\.", it)[:2])
    }
    chosen = {it for it in body if _registers(it, words, set())}
    if not chosen:
        raise ModelError(
            f"The custom operator {min(operators)} is defined inside a function of the script,"
            " where opgap's workers cannot get at it. Define it at the top level, or in a module."
        )
    own = {name for it in chosen for name in _bound_by(it)}
    chosen |= {it for it in body if _registers(it, words, own)}
    while needed := {
        it for it in body if it not in chosen and _bound_by(it) & {*chain(*map(_used_by, chosen))}
    }:
        chosen |= needed
    futures = (it for it in body if getattr(it, "module", None) == "__future__")
    return "\n".join(ast.unparse(it) for it in sorted({*futures, *chosen}, key=body.index))


def _registers(statement: ast.stmt, words: set[str], own: set[str]) -> bool:
    """It names the operator in a call of torch's library, or goes on from one that does."""
    parts: list[ast.expr] = [*getattr(statement, "decorator_list", ())]
    parts += [statement.value] if isinstance(statement, ast.Expr | ast.Assign) else []
    for part in parts:
        function = ast.unparse(part.func if isinstance(part, ast.Call) else part)
        texts = (it.value for it in ast.walk(part) if isinstance(it, ast.Constant))
        is_named = any(str(it).partition("(")[0] in words for it in texts)
        if _REGISTERING.search(function) and (is_named or own & {*_used_by(part)}):
            return True
    return False


def _bound_by(statement: ast.stmt) -> set[str]:
    if isinstance(statement, ast.Import | ast.ImportFrom):
        return {it.asname or it.name.partition(".")[0] for it in statement.names}
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return {statement.name}
    nodes = ast.walk(statement) if isinstance(statement, ast.Assign | ast.AnnAssign) else ()
    return {it.id for it in nodes if isinstance(it, ast.Name) and isinstance(it.ctx, ast.Store)}


def _used_by(node: ast.AST) -> Iterator[str]:
    """Without a function's own variables, such as an x that the script has too."""
    scopes = [symtable.symtable(ast.unparse(node), "script", "exec")]
    for scope in scopes:
        scopes += scope.get_children()
        yield from (
            it.get_name() for it in scope.get_symbols() if it.is_global() and it.is_referenced()
        )


def loaded_libraries() -> tuple[str, ...]:
    return tuple(sorted(path for path in torch.ops.loaded_libraries if "/torchao/" not in path))


def load_libraries(paths: Iterable[str]) -> None:
    """One that this machine lacks shows as a missing operator, if it is needed."""
    for path in filter(os.path.exists, paths):
        torch.ops.load_library(path)
