"""Spares torch and ExecuTorch work that they repeat in every lowering. No program changes."""

import functools
import gc

from opgap.tasks.workers.shortcuts import fake_tensors, lazy_code, lookups

# Tracing makes many objects that live until the job ends, and each collection walks them again.
_OBJECTS_PER_COLLECTION = 50_000


@functools.cache
def take_shortcuts() -> None:
    gc.set_threshold(_OBJECTS_PER_COLLECTION)
    for shortcut in (fake_tensors, lazy_code, lookups):
        shortcut.install()
