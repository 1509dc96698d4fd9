"""Qualcomm's QNN, on the x86 emulator of its HTP."""

from opgap.tasks.backends.qnn.libraries import load_libraries

# ExecuTorch's QNN modules read the SDK's version as they are imported.
load_libraries()
