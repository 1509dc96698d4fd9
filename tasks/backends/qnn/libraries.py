"""Loads Qualcomm's libraries, from the user's SDK or from the wheel of the `qnn` extra."""

import atexit
import ctypes
import os
import shutil
import tempfile
from pathlib import Path

import torch  # noqa: F401  Loading QNN's libraries before torch's ends in a segfault.

from opgap.configs.errors import Unavailable
from opgap.configs.qnn_sdk import LIBRARIES, LIBRARY_FOLDER, MEND, find_qnn_libraries


def load_libraries() -> None:
    folder = find_qnn_libraries()
    if not os.environ.get("QNN_SDK_ROOT"):
        # ExecuTorch wants an SDK's layout. It downloads one if the variable is unset.
        root = Path(tempfile.mkdtemp(prefix="opgap-qnn-"))
        atexit.register(shutil.rmtree, root, ignore_errors=True)
        (root / LIBRARY_FOLDER).parent.mkdir()
        (root / LIBRARY_FOLDER).symlink_to(folder)
        os.environ["QNN_SDK_ROOT"] = str(root)
    for name in LIBRARIES:
        try:
            # ExecuTorch opens them by bare name, which then finds the loaded ones.
            ctypes.CDLL(str(folder / name))
        except OSError as error:
            raise Unavailable(
                f"Qualcomm's {name} does not load: {error}. Its SDK needs LLVM's libc++. Install"
                f" that, or unset QNN_SDK_ROOT and run: {MEND}"
            ) from None
