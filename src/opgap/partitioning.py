"""Context-aware partitioning for your own export script. docs/partitioning.md explains it."""

from opgap.tasks.engine.handles.numbering import mark_handles
from opgap.tasks.engine.partition.partitioner import ContextPartitioner
from opgap.tasks.engine.partition.rounds import Withdrawal
from opgap.tasks.graphs.delegation.partition import Partition, Rule
from opgap.tasks.graphs.delegation.rules import (
    KeepOnCpu,
    MinOperations,
    MinOperationsPerByte,
    MinOperators,
    NeedsCompute,
)

__all__ = [
    "ContextPartitioner",
    "KeepOnCpu",
    "MinOperations",
    "MinOperationsPerByte",
    "MinOperators",
    "NeedsCompute",
    "Partition",
    "Rule",
    "Withdrawal",
    "mark_handles",
]
