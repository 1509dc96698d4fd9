"""Pickles the arguments of a user's step, so that another process can repeat it."""

import contextlib
import io
import pkgutil
import sys
from types import ModuleType, SimpleNamespace
from typing import Any

import cloudpickle
import torch
from torch.export import ExportedProgram

from opgap.tasks.engine.user_code import own_modules

_DIALECTS = "executorch.exir.dialects._ops"
_LIBRARIES = ("torch", "torchao", "executorch", "opgap")


class _Pickler(cloudpickle.Pickler):
    def persistent_id(self, value: object) -> str | None:
        """A pass that holds the program is given the one that is then being lowered."""
        return "program" if isinstance(value, ExportedProgram) else None

    def reducer_override(self, value: Any) -> Any:
        if name := _name_among_operators(value):
            return pkgutil.resolve_name, (name,)
        if type(value).__name__ == "ExportTracer":
            # An ExportPass makes a new one for each graph.
            return SimpleNamespace, (), {"fake_tensor_mode": None}
        return super().reducer_override(value)


def _name_among_operators(value: Any) -> str | None:
    """Operators and their namespaces are made on first use, and pickle cannot find them."""
    kind = type(value)
    if isinstance(value, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        return f"torch:ops.{value}"
    if isinstance(value, torch._ops._Ops | torch._ops._OpNamespace):
        return value.__name__.replace(".", ":", 1)
    if not kind.__module__.startswith("executorch.exir.dialects"):
        return None
    if isinstance(value, ModuleType):
        return f"{_DIALECTS}:{value.__name__.removeprefix('exir.')}"
    if "OpOverload" in kind.__name__:
        return f"{_DIALECTS}:ops.{'backend' if 'Backend' in kind.__name__ else 'edge'}.{value._op}"
    return None


def freeze(value: object) -> bytes:
    """With the code of the user's own classes and functions, which may be in a script."""
    own = [module for name, module in own_modules() if name.partition(".")[0] not in _LIBRARIES]
    with contextlib.ExitStack() as undo, io.BytesIO() as file:
        for module in {it.__name__: it for it in own if it.__name__ in sys.modules}.values():
            if module.__name__ not in cloudpickle.list_registry_pickle_by_value():
                cloudpickle.register_pickle_by_value(module)
                undo.callback(cloudpickle.unregister_pickle_by_value, module)
        _Pickler(file).dump(value)
        return file.getvalue()
