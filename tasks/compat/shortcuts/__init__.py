"""Spares torch and ExecuTorch work that they repeat in every lowering. No program changes."""
