"""Writes the settled partitions back as ExecuTorch's delegation tags."""

from collections.abc import Mapping, Sequence

from executorch.exir.backend.partitioner import PartitionResult

from opgap.tasks.graphs.delegation.partition import Partition
from opgap.tasks.graphs.operators import call_nodes
from opgap.tasks.graphs.tags import DELEGATION_TAG


def retag(result: PartitionResult, changed: Mapping[str, Sequence[Partition]]) -> PartitionResult:
    """`changed` has the pieces that are left of each proposed tag that lost a node."""
    program = result.tagged_exported_program
    specs = {tag: spec for tag, spec in result.partition_tags.items() if tag not in changed}
    for node in call_nodes(program.graph_module):
        if node.meta.get(DELEGATION_TAG) in changed:
            del node.meta[DELEGATION_TAG]
    for tag, pieces in changed.items():
        for number, piece in enumerate(pieces):
            specs[f"{tag}_piece{number}"] = result.partition_tags[tag]
            for node in piece.nodes:
                node.meta[DELEGATION_TAG] = f"{tag}_piece{number}"
    signature = program.graph_signature
    mutated = set(signature.buffers_to_mutate.values())
    for node in program.graph.find_nodes(op="placeholder"):
        if node.meta.get(DELEGATION_TAG) not in changed:
            continue
        del node.meta[DELEGATION_TAG]
        # ExecuTorch copies a constant for its other readers. State it cannot copy, so none owns it.
        readers = {user.meta.get(DELEGATION_TAG) for user in node.users} & specs.keys()
        if readers and signature.inputs_to_buffers.get(node.name) not in mutated:
            node.meta[DELEGATION_TAG] = min(readers)
    return PartitionResult(program, specs)
