"""Where a program's custom operators come from, so that another process can have them too."""

import os
import re
import sys
from collections.abc import Iterable
from types import ModuleType
from typing import Any

import torch
from torch.export import ExportedProgram

from opgap.tasks.compat.pytorch import definition_of
from opgap.tasks.graphs.operators import call_nodes

_BUILT_IN_NAMESPACES = ("aten", "prims", "higher_order", "quantized_decomposed", "torchao")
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


def loaded_libraries() -> tuple[str, ...]:
    return tuple(sorted(path for path in torch.ops.loaded_libraries if "/torchao/" not in path))


def load_libraries(paths: Iterable[str]) -> None:
    """One that this machine lacks shows as a missing operator, if it is needed."""
    for path in filter(os.path.exists, paths):
        torch.ops.load_library(path)
