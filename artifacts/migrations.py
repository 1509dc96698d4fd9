"""All that it takes to read what an earlier release stored.

A field or a column that was added since needs nothing here, because it has a default.
"""

import importlib
import pickle
import sys
from typing import Any

from opgap.artifacts.formats import require_known_format
from opgap.configs.environments import DEFAULT_ENVIRONMENT

VALUES = "values-"
"""Starts a digest of the samples' values. Earlier ones were of the bytes of their file."""
_MOVED_MODULES = {
    "engine.models.generation": "engine.inputs.sources.generation",
    "engine.partitioning.partitioner": "engine.partition.partitioner",
    "engine.partitioning.rounds": "engine.partition.rounds",
    "engine.precision.mixed": "engine.quantize.mixed",
    "engine.precision.ranges": "engine.quantize.ranges",
    "engine.scoring.labels": "engine.compare.metrics.labels",
    "engine.tracing.driving": "engine.model.driving",
    "engine.tracing.dynamic": "engine.model.dynamic",
    "engine.tracing.signature": "engine.model.signature",
    "graphs.partitions.partition": "graphs.delegation.partition",
    "graphs.partitions.rules": "graphs.delegation.rules",
    "graphs.partitions.traits": "graphs.delegation.traits",
}


def upgrade_progress(fields: dict[str, Any]) -> dict[str, Any]:
    """A cell's record of format 1 has its fp16 export, and programs built late, elsewhere."""
    export, lowered, executed = (fields.get(it) or {} for it in ("export", "lower", "execute"))
    if half := export.pop("half", None):
        export["casts"] = {"float16": half}
    # Only later records name their environment.
    if export and "environment" not in fields:
        fields["environment"] = {"name": DEFAULT_ENVIRONMENT, **export["fingerprint"]["versions"]}
    lowered.update(executed.pop("built_late", None) or {})
    return fields


def are_inputs_comparable(one: str, other: str) -> bool:
    return one.startswith(VALUES) == other.startswith(VALUES)


def unpickle(content: bytes, what: str) -> Any:
    """A pickle names each class by its module, and so does a pickle inside it."""
    for old, new in _MOVED_MODULES.items():
        if f"opgap.tasks.{old}".encode() in content:
            sys.modules[f"opgap.tasks.{old}"] = importlib.import_module(f"opgap.tasks.{new}")
    value = pickle.loads(content)
    require_known_format(value["format"] if isinstance(value, dict) else value.format, what)
    return value
