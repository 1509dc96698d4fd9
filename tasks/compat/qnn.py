"""What opgap needs of Qualcomm's lowering that has no public name."""

import contextlib
import inspect
from pathlib import Path
from typing import Any

from executorch.backends.qualcomm._passes import qnn_pass_manager


def make_pass_manager() -> Any:
    """Qualcomm's own entry point runs its passes, and takes no partitioner."""
    choose = getattr(qnn_pass_manager, "get_qnn_pass_manager_cls", None)
    return choose()() if choose else qnn_pass_manager.QnnPassManager()


def edge_passes(program: Any, compiler_specs: Any) -> Any:
    """Early releases have the same for every target."""
    passes = make_pass_manager().get_to_edge_transform_passes
    takes_specs = "compiler_specs" in inspect.signature(passes).parameters
    return passes(program, compiler_specs=compiler_specs) if takes_specs else passes(program)


def sdk_build_id() -> str:
    try:
        from executorch.backends.qualcomm.utils.check_qnn_version import get_sdk_build_id
    except ImportError:
        # Where early releases have it.
        from executorch.backends.qualcomm.utils.utils import get_sdk_build_id
    return str(get_sdk_build_id())


def note_processors_vendor() -> None:
    """A shortcut. ExecuTorch would take over a second, in every worker, to find this out."""
    with contextlib.suppress(ImportError, OSError):
        from executorch.backends.qualcomm.utils import qnn_sdk_setup

        qnn_sdk_setup._vendor_is_amd = "AuthenticAMD" in Path("/proc/cpuinfo").read_text()
