"""The gaps of the edge nodes that an operator was decomposed into."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Node

from opgap.artifacts.tables.placement import decomposed_nodes
from opgap.artifacts.tables.rows import NodeRow, PlanRow
from opgap.artifacts.tables.tensors import TensorKey, TensorWriter
from opgap.tasks.engine.execute.dumps.candidates import DumpedTensor
from opgap.tasks.engine.execute.dumps.etdump import Logged
from opgap.tasks.graphs.evaluation import Evaluation, known_except
from opgap.tasks.graphs.gaps import Gap, measure, worst
from opgap.tasks.graphs.operators import node_ids, producer, yields_tensor
from opgap.tasks.graphs.program import Program
from opgap.tasks.graphs.tensors import to_row


class NodeGaps:
    """`edge` is the program as the partitioner saw it, so its nodes have the plan's names."""

    def __init__(self, edge: Program, plan: Sequence[PlanRow]) -> None:
        self._edge = edge
        self._wanted = {row.node_id: row for row in decomposed_nodes(plan)}
        ids = node_ids(edge.exported.graph_module)
        self._holders = {
            (ids[producer(node)[0]], producer(node)[1]): node for node in ids if yields_tensor(node)
        }
        self._gaps: dict[tuple[str, int], list[tuple[Gap, Gap]]] = defaultdict(list)

    def add(
        self,
        writer: TensorWriter,
        sample: int,
        inputs: Sequence[Any],
        logged: Logged,
        candidates: Sequence[DumpedTensor],
    ) -> None:
        seen: dict[Node, tuple[DumpedTensor, torch.Tensor]] = {}
        for candidate in (candidate for candidate in candidates if len(candidate.nodes) == 1):
            node = self._holders.get((candidate.nodes[0].node_id, candidate.output_index or 0))
            tensor = candidate.readings(logged)[0]
            if node and node not in seen and tensor.shape == node.meta["val"].shape:
                seen[node] = candidate, tensor

        def on_device(node: Node) -> torch.Tensor | None:
            if node not in seen:
                return None
            candidate, tensor = seen[node]
            return candidate.real(tensor).to(node.meta["val"].dtype)

        for node, in_pytorch in Evaluation(self._edge, inputs).walk():
            if node not in seen or seen[node][0].nodes[0].node_id not in self._wanted:
                continue
            candidate, tensor = seen[node]
            row, encoding, index = candidate.nodes[0], candidate.encoding, producer(node)[1]
            expected = Evaluation(self._edge, inputs, known_except(node, on_device)).value(node)
            if encoding:
                expected = encoding.dequantize(encoding.quantize(expected))
            actual = candidate.real(tensor)
            local = measure(expected, actual, encoding.scale if encoding else None)
            self._gaps[row.node_id, index].append((local, measure(in_pytorch, actual)))
            scaling = (encoding.scale, encoding.zero_point) if encoding else (None, None)
            stored = to_row(TensorKey("node", sample, row.debug_handle, index), tensor, *scaling)
            writer.write(replace(stored, node_id=row.node_id))

    def rows(self) -> list[NodeRow]:
        rows = []
        for (node_id, index), gaps in self._gaps.items():
            local, accumulated = (worst(column) for column in zip(*gaps, strict=True))
            rows.append(
                NodeRow(
                    node_id=node_id,
                    output_index=index,
                    debug_handle=self._wanted[node_id].debug_handle,
                    op=self._wanted[node_id].op,
                    local_sqnr_db=local.sqnr_db,
                    local_max_abs_error=local.max_abs_error,
                    local_max_steps=local.max_steps,
                    accumulated_sqnr_db=accumulated.sqnr_db,
                )
            )
        return rows
