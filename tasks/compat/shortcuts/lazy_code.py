"""Generates a graph's Python only when something asks for it.

Every pass recompiles its graph several times, and hardly any of that code is ever run.
"""

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any
from unittest.mock import patch

from torch.fx import GraphModule
from torch.fx.graph import PythonCode, _PyTreeCodeGen

_recompile_now, _reduce = GraphModule.recompile, GraphModule.__reduce__
_MADE_BY_RECOMPILING = ("_code", "_lineno_map", "_prologue_start")
_POSTPONED: weakref.WeakSet[GraphModule] = weakref.WeakSet()


class _Postponed:
    """Stands for one of the attributes that recompiling sets, and recompiles when it is read."""

    def __init__(self, name: str, module: GraphModule | None = None) -> None:
        self._name, self._module = name, weakref.ref(module) if module is not None else lambda: None

    def __get__(self, instance: GraphModule | None, owner: type) -> Any:
        module = self._module() if instance is None else instance
        if module is None:
            return self
        _recompile_now(module)
        return getattr(owner if instance is None else instance, self._name)


class _PostponedCode:
    """What `recompile` returns. Only pickling reads it."""

    def __init__(self, module: GraphModule) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        code: PythonCode = _recompile_now(self._module)
        return getattr(code, name)


def _recompile_later(module: GraphModule) -> _PostponedCode:
    if isinstance(codegen := module.graph._codegen, _PyTreeCodeGen):
        vars(module).update(
            _in_spec=codegen.pytree_info.in_spec, _out_spec=codegen.pytree_info.out_spec
        )
    for name in _MADE_BY_RECOMPILING:
        vars(module).pop(name, None)
    # Each GraphModule has a class of its own.
    type(module).forward = _Postponed("forward", module)  # type: ignore[assignment]
    module._recompile_submodules()
    _POSTPONED.add(module)
    return _PostponedCode(module)


def _reduce_with_code(module: GraphModule) -> Any:
    """Pickling copies the module's attributes first, and needs the code among them."""
    _recompile_now(module)
    return _reduce(module)


@contextlib.contextmanager
def installed() -> Iterator[None]:
    postponing: dict[str, Any] = {name: _Postponed(name) for name in _MADE_BY_RECOMPILING}
    postponing.update(recompile=_recompile_later, __reduce__=_reduce_with_code)
    try:
        with patch.multiple(GraphModule, create=True, **postponing):
            yield
    finally:
        # What outlives the block has nothing left to generate its code.
        while _POSTPONED:
            if "_code" not in vars(module := _POSTPONED.pop()):
                _recompile_now(module)


def suspended() -> contextlib.AbstractContextManager[object]:
    return patch.object(GraphModule, "recompile", _recompile_now)
