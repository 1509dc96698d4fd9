"""Spares torch some bookkeeping that it repeats in every decomposition. No result changes."""

import gc
from typing import Any
from unittest.mock import patch

from torch._export import utils
from torch.export import decomp_utils, exported_program

# Tracing makes many objects that live until the job ends, and each collection walks them again.
_OBJECTS_PER_COLLECTION = 50_000


def take_shortcuts() -> None:
    gc.set_threshold(_OBJECTS_PER_COLLECTION)
    for module in (decomp_utils, exported_program):
        vars(module)["_collect_all_valid_cia_ops"] = _collect_composite_operators


def _collect_composite_operators() -> Any:
    """torch lists the dispatcher's operators again for each of some forty namespaces."""
    utils._materialize_cpp_cia_ops()
    with patch.object(utils, "_materialize_cpp_cia_ops", lambda: None):
        return utils._collect_all_valid_cia_ops()
