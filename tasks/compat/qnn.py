"""What opgap needs of Qualcomm's lowering that has no public name."""

import contextlib
from pathlib import Path

# Qualcomm's own entry point runs these passes, and takes no partitioner.
from executorch.backends.qualcomm._passes.qnn_pass_manager import get_qnn_pass_manager_cls
from executorch.backends.qualcomm.utils import qnn_sdk_setup


def note_processors_vendor() -> None:
    """A shortcut. ExecuTorch would take over a second, in every worker, to find this out."""
    with contextlib.suppress(OSError):
        qnn_sdk_setup._vendor_is_amd = "AuthenticAMD" in Path("/proc/cpuinfo").read_text()
