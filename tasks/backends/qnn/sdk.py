"""Finds and loads Qualcomm's libraries, from the user's SDK or from the wheel of the extra."""

import atexit
import ctypes
import importlib.util
import os
import platform
import shutil
import tempfile
from pathlib import Path

LIBRARY_FOLDER = "lib/x86_64-linux-clang"
LIBRARIES = ("libQnnHtp.so", "libQnnSystem.so")
INSTALL = "pip install 'opgap[qnn]'"


def _find_libraries() -> Path:
    """In the user's SDK if QNN_SDK_ROOT names one, and else in Qualcomm's wheel."""
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        raise ImportError("Qualcomm's compiler and emulator need Linux on x86-64.")
    if root := os.environ.get("QNN_SDK_ROOT"):
        folder = Path(root, LIBRARY_FOLDER)
        if missing := [name for name in LIBRARIES if not (folder / name).is_file()]:
            raise ImportError(
                f"QNN_SDK_ROOT is {root}, which has no {LIBRARY_FOLDER}/{missing[0]}. Point it at"
                f" a QNN SDK, or unset it and run: {INSTALL}"
            )
        return folder
    wheel = importlib.util.find_spec("onnxruntime_qnn")
    found = (
        next(Path(wheel.origin).parent.rglob(LIBRARIES[0]), None)
        if wheel and wheel.origin
        else None
    )
    if found is None:
        raise ImportError(
            f"Qualcomm's libraries are missing. Set QNN_SDK_ROOT to a QNN SDK, or run: {INSTALL}"
        )
    return found.parent


def load_libraries() -> None:
    """ExecuTorch's QNN modules read the SDK's version as they are imported."""
    import torch  # noqa: F401  Loading QNN's libraries before torch's ends in a segfault.

    folder = _find_libraries()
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
            raise ImportError(
                f"Qualcomm's {name} does not load: {error}. Its SDK needs LLVM's libc++. Install"
                f" that, or unset QNN_SDK_ROOT and run: {INSTALL}"
            ) from None
