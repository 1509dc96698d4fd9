"""A first look at an ETRecord, quick enough to refuse a wrong file before any work."""

import json
import re
import zipfile
from pathlib import Path

_MARK = "ETRECORD_V0"
_EDGE_PROGRAM = re.compile(r"edge_dialect_exported_program(/forward)?")
# In ExecuTorch's serialized graphs.
_HALF_TENSOR = re.compile(rb'"dtype": ?6\b')


def recorded_precision(path: Path) -> str:
    """fp16 if the device computed in it. A quantized record is its own reference, as in fp32."""
    try:
        with zipfile.ZipFile(path) as archive:
            archive.getinfo(_MARK)
            graph = archive.read(next(filter(_EDGE_PROGRAM.fullmatch, archive.namelist())))
            delegates = json.loads(archive.read("delegate_map")).get("forward", {})
    except (OSError, KeyError, ValueError, StopIteration, zipfile.BadZipFile):
        raise ValueError(
            f"{path.name} is damaged, or no ETRecord with a method 'forward'. Lower with"
            " generate_etrecord=True, and save it with get_etrecord().save()."
        ) from None
    is_qnn = any(delegate["name"] == "QnnBackend" for delegate in delegates.values())
    is_half = is_qnn or _HALF_TENSOR.search(graph)
    return "fp16" if is_half and b"quantize_per_" not in graph else "fp32"
