"""Context-aware partitioning for your own export script. docs/partitioning.md explains it."""

from opgap.tasks.handles.numbering import mark_handles
from opgap.tasks.partition.context.partition import Partition, Rule
from opgap.tasks.partition.context.partitioner import ContextPartitioner
from opgap.tasks.partition.context.rounds import Withdrawal
from opgap.tasks.partition.context.rules import (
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
