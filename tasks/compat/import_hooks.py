"""Wraps functions of modules that may not have been imported yet. It imports none of them."""

import functools
import sys
from collections import defaultdict
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Hook = Callable[..., Any]
"""Takes the original function, and then its arguments."""


class ImportHooks:
    def __init__(self) -> None:
        self._before: dict[str, Callable[[], object]] = {}
        self._after: dict[str, list[Callable[[], object]]] = defaultdict(list)
        sys.meta_path.insert(0, self)

    def before_import(self, module: str, action: Callable[[], object]) -> None:
        self._before[module] = action

    def after_import(self, module: str, action: Callable[[], object]) -> None:
        if module in sys.modules:
            action()
        else:
            self._after[module].append(action)

    def wrap(self, function: str, hook: Hook) -> None:
        """`function` is module:name or module:Class.name."""
        module, _, path = function.partition(":")
        self.after_import(module, lambda: _wrap(sys.modules[module], path, hook))

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if action := self._before.pop(name, None):
            action()
        if name not in self._after:
            return None
        found = (it.find_spec(name, path, target) for it in sys.meta_path if it is not self)
        spec = next(filter(None, found), None)
        if spec and spec.loader:
            run = spec.loader.exec_module

            def exec_module(module: ModuleType) -> None:
                run(module)
                for action in self._after.pop(name, ()):
                    action()

            vars(spec.loader)["exec_module"] = exec_module
        return spec


def _wrap(module: ModuleType, path: str, hook: Hook) -> None:
    *classes, name = path.split(".")
    owner = functools.reduce(getattr, classes, module)
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return hook(original, *args, **kwargs)

    setattr(owner, name, wrapped)
    for other in [it for it in sys.modules.values() if type(it) is ModuleType and not classes]:
        if vars(other).get(name) is original:
            setattr(other, name, wrapped)
