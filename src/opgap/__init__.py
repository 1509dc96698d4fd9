"""Finds the operator that broke your ExecuTorch model's numbers.

The names in `__all__`, here and in `opgap.partitioning`, are the public API. All else is internal.
"""

import importlib
import sys
from typing import TYPE_CHECKING, Any

from opgap.configs.errors import NOT_ON_WINDOWS, ConfigError, NotFoundError, OpgapError

if TYPE_CHECKING:
    from opgap.api import Model, Run, check, open_run, run_sweep

__all__ = [
    "ConfigError",
    "Model",
    "NotFoundError",
    "OpgapError",
    "Run",
    "check",
    "open_run",
    "run_sweep",
]


def __getattr__(name: str) -> Any:
    # On first use, so that `opgap --help` does not wait for Arrow.
    if sys.platform == "win32" and name in (*__all__, "testing"):
        raise OpgapError(NOT_ON_WINDOWS)
    if name == "testing":
        return importlib.import_module("opgap.testing")
    if name in __all__:
        from opgap import api

        return getattr(api, name)
    raise AttributeError(f"module 'opgap' has no attribute '{name}'")
