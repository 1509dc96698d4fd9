"""What defines a script's own operators, as a module that does not run the rest of the script."""

import ast
import contextlib
import functools
import symtable
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

import cloudpickle

from opgap.tasks.backends.step_source import globals_in
from opgap.tasks.engine.model.errors import ModelError

_DEFINITIONS = (ast.Import, ast.ImportFrom, ast.FunctionDef, ast.ClassDef)
_ONLY_CHECKING = ("opcheck", "infer_schema")


def definitions_in_script(operator: str) -> str:
    """Its calls of torch.library and the code that they use. Any data is as it is now."""
    script = vars(sys.modules["__main__"])
    body = [*_flattened(ast.parse(Path(script["__file__"]).read_bytes()).body)]
    chosen = {*filter(_registers, body)}
    if not chosen:
        raise ModelError(
            f"The custom operator {operator} is defined inside a function of the script, where"
            " opgap's workers cannot get at it. Define it at the top level, or in a module."
        )
    code = [it for it in body if isinstance(it, _DEFINITIONS)]
    chosen |= {it for it in code if getattr(it, "module", None) == "__future__"}
    while more := _binding(_used_by(chosen), code) - chosen:
        chosen |= more
    names = (_used_by(chosen) & script.keys()) - {name for it in chosen for name in _bound_by(it)}
    try:
        data = cloudpickle.dumps({name: script[name] for name in sorted(names)})
    except Exception as error:
        raise ModelError(
            f"The custom operator {operator} uses something of the script that cannot be copied"
            f" ({error}). Move it to a module that the script imports."
        ) from None
    lines = [ast.unparse(it) for it in sorted(chosen, key=body.index)]
    lines.insert(
        sum(it.startswith("from __future__") for it in lines),
        f"globals().update(__import__('pickle').loads({data!r}))",
    )
    return "\n".join(lines)


def _flattened(statements: Iterable[ast.stmt]) -> Iterator[ast.stmt]:
    """With those under an `if`, `try` or `with` in its place."""
    for statement in statements:
        if isinstance(statement, ast.If | ast.Try | ast.With):
            yield from _flattened(statement.body)
        else:
            yield statement


def _registers(statement: ast.stmt) -> bool:
    parts = statement.decorator_list if isinstance(statement, ast.FunctionDef) else [statement]
    calls = [it.func for part in parts for it in ast.walk(part) if isinstance(it, ast.Call)]
    is_class = isinstance(statement, ast.ClassDef)
    return not is_class and any(map(_is_of_torchs_library, (*calls, *parts)))


def _is_of_torchs_library(node: ast.AST) -> bool:
    with contextlib.suppress(AttributeError):
        found: object = functools.reduce(
            getattr, ast.unparse(node).split("."), sys.modules["__main__"]
        )
        is_own = found.__module__.startswith(("torch.library", "torch._library"))
        return is_own and getattr(found, "__name__", "opcheck") not in _ONLY_CHECKING
    return False


def _binding(names: set[str], statements: Iterable[ast.stmt]) -> set[ast.stmt]:
    return {it for it in statements if _bound_by(it) & names}


def _bound_by(statement: ast.stmt) -> set[str]:
    symbols = symtable.symtable(ast.unparse(statement), "script", "exec").get_symbols()
    return {it.get_name() for it in symbols if it.is_assigned() or it.is_imported()}


def _used_by(statements: Iterable[ast.stmt]) -> set[str]:
    symbols = (it for statement in statements for it in globals_in(ast.unparse(statement)))
    return {it.get_name() for it in symbols if it.is_referenced()}
