"""Where Qualcomm's libraries are, and the chips that they compile for."""

import importlib.util
import os
import platform
from pathlib import Path

from opgap.configs.errors import Unavailable

LIBRARY_FOLDER = "lib/x86_64-linux-clang"
LIBRARIES = ("libQnnHtp.so", "libQnnSystem.so")
MEND = "pip install 'opgap[qnn]'"
SOCS = """
    QCM6490 QCS9100 SA8255 SA8295 SA8540 SA8797 SAR2230P SC8380XP SC8480XP SM7675 SM8350 SM8450
    SM8475 SM8550 SM8635 SM8650 SM8750 SM8845 SM8850 SSG2115P SSG2125P SW6100 SXR1230P SXR2230P
    SXR2330P
""".split()  # noqa: SIM905


def find_qnn_libraries() -> Path:
    """In the user's SDK if QNN_SDK_ROOT names one, and else in Qualcomm's wheel."""
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        raise Unavailable("Qualcomm's compiler and emulator need Linux on x86-64.")
    if root := os.environ.get("QNN_SDK_ROOT"):
        folder = Path(root, LIBRARY_FOLDER)
        if missing := [name for name in LIBRARIES if not (folder / name).is_file()]:
            raise Unavailable(
                f"QNN_SDK_ROOT is {root}, which has no {LIBRARY_FOLDER}/{missing[0]}. Point it at"
                f" a QNN SDK, or unset it and run: {MEND}"
            )
        return folder
    wheel = importlib.util.find_spec("onnxruntime_qnn")
    found = (
        next(Path(wheel.origin).parent.rglob(LIBRARIES[0]), None)
        if wheel and wheel.origin
        else None
    )
    if found is None:
        raise Unavailable(
            f"Qualcomm's libraries are missing. Set QNN_SDK_ROOT to a QNN SDK, or run: {MEND}"
        )
    return found.parent
