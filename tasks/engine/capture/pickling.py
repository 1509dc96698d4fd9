"""Pickles the arguments of a user's step, so that another process can repeat it."""

import pkgutil
from types import ModuleType, SimpleNamespace
from typing import Any

import cloudpickle
from executorch.exir import EdgeProgramManager
from torch.export import ExportedProgram

from opgap.tasks.compat.exir import EDGE_OPERATORS
from opgap.tasks.compat.pytorch import (
    OPERATOR_NAMESPACES,
    OpOverload,
    OpOverloadPacket,
    aten_operator,
)
from opgap.tasks.engine.model.user_code import pickle_with_code


class _Pickler(cloudpickle.Pickler):
    def persistent_id(self, value: object) -> str | None:
        """A pass that holds the program is given the one that is then being lowered."""
        if isinstance(value, EdgeProgramManager):
            return "edge"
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
    if isinstance(value, OpOverload | OpOverloadPacket):
        return f"torch:ops.{value}"
    if isinstance(value, OPERATOR_NAMESPACES):
        return value.__name__.replace(".", ":", 1)
    if not kind.__module__.startswith("executorch.exir.dialects"):
        return None
    if isinstance(value, ModuleType):
        return f"{EDGE_OPERATORS}:{value.__name__.removeprefix('exir.')}"
    if "OpOverload" in kind.__name__:
        dialect = "backend" if "Backend" in kind.__name__ else "edge"
        return f"{EDGE_OPERATORS}:ops.{dialect}.{aten_operator(value)}"
    return None


def pickle_step(value: object) -> bytes:
    return pickle_with_code(value, _Pickler)
