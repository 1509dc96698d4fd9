"""Lets ExecuTorch's Neutron modules load where NXP's SDK is not installed.

Only one of them needs the SDK: the one that describes targets and compiles for them.
"""

import importlib.util
import sys
from types import ModuleType, SimpleNamespace
from typing import Any, NoReturn

# It was renamed in ExecuTorch 1.6.
_MANAGERS = {
    "neutron_compiler_manager": "NeutronCompilerManager",
    "neutron_converter_manager": "NeutronConverterManager",
}
# NXP publishes no table of these. The number of MACs follows from ExecuTorch's own history.
TARGETS = {"imxrt700": SimpleNamespace(name="imxrt700", hwVersion=2, subsystem=False, numMacs=8)}


def has_sdk() -> bool:
    return importlib.util.find_spec("eiq_neutron_sdk") is not None


class _TargetsOnly:
    def __init__(self, *arguments: Any, **options: Any) -> None:
        pass

    def verify_target(self, target: str) -> None:
        if target not in TARGETS:
            raise ValueError(f"Without NXP's SDK, only {', '.join(TARGETS)} is known.")

    def get_compiler(self) -> SimpleNamespace:
        return SimpleNamespace(getNeutronTarget=TARGETS.__getitem__)

    def compile(self, *arguments: Any, **options: Any) -> NoReturn:
        raise RuntimeError("Compiling for Neutron needs NXP's eIQ Neutron SDK.")

    get_converter, convert = get_compiler, compile


def describe_target_without_sdk() -> None:
    """ExecuTorch's Neutron modules ask for the target as they are imported."""
    for name, manager in () if has_sdk() else _MANAGERS.items():
        path = f"executorch.backends.nxp.backend.{name}"
        vars(sys.modules.setdefault(path, ModuleType(path))).setdefault(manager, _TargetsOnly)
