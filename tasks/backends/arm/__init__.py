"""Arm: TOSA, and VGF and Ethos-U, which are compiled from it."""
