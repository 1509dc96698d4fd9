"""A first look at an ETRecord, quick enough to refuse a wrong file before any work."""

import json
import re
import zipfile
from pathlib import Path

from opgap.configs.backends import delegate_target
from opgap.configs.precisions import FP16, FP32
from opgap.configs.targets import FORWARD

_MARK = "ETRECORD_V0"
_EDGE_PROGRAM = re.compile(f"edge_dialect_exported_program(/{FORWARD})?")
# In ExecuTorch's serialized graphs.
_HALF_TENSOR = re.compile(rb'"dtype": ?6\b')


def recorded_precision(path: Path) -> str:
    """fp16 if the device computed in it. A quantized record is its own reference, as in fp32."""
    try:
        with zipfile.ZipFile(path) as archive:
            archive.getinfo(_MARK)
            graph = archive.read(next(filter(_EDGE_PROGRAM.fullmatch, archive.namelist())))
            delegates = json.loads(archive.read("delegate_map")).get(FORWARD, {})
    except (OSError, KeyError, ValueError, StopIteration, zipfile.BadZipFile):
        raise ValueError(
            f"{path.name} is damaged, or no ETRecord with a method '{FORWARD}'. Lower with"
            " generate_etrecord=True, and save it with get_etrecord().save()."
        ) from None
    targets = (delegate_target(delegate["name"]) for delegate in delegates.values())
    is_half = any(it and it.computes_in == FP16.dtype for it in targets) or _HALF_TENSOR.search(
        graph
    )
    return (FP16 if is_half and b"quantize_per_" not in graph else FP32).name
