"""Qualcomm's QNN, on the x86 emulator of its HTP."""
