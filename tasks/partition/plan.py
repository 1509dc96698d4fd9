"""The plan: each edge node's partition, or why it stays on the CPU."""

from collections.abc import Callable
from typing import Any

from executorch.exir.backend.partitioner import Partitioner, PartitionResult
from torch.export import ExportedProgram
from torch.fx import Node

from opgap.artifacts.tables import PlanRow
from opgap.tasks.backends.base import Backend
from opgap.tasks.graphs.operators import is_compute, is_getitem, node_ids, op_name, producer
from opgap.tasks.graphs.tags import HANDLE, INSERTED, ROLE, get_tag
from opgap.tasks.handles.resolution import adopt_orphans


class WatchedPartitioner(Partitioner):
    """The backend's partitioner, unchanged. What it decides is shown to `on_plan`."""

    def __init__(self, backend: Backend, on_plan: Callable[[list[PlanRow]], None]) -> None:
        super().__init__()
        self._backend, self._inner, self._on_plan = backend, backend.partitioner(), on_plan

    def partition(self, exported_program: ExportedProgram) -> PartitionResult:
        result = PartitionResult(exported_program, {})
        with self._backend.refusals() as refusals:
            if self._inner is not None:
                result = self._inner.partition(exported_program)
        self._on_plan(self._read_plan(result, refusals))
        return result

    def ops_to_not_decompose(self, ep: ExportedProgram) -> Any:
        return ([], None) if self._inner is None else self._inner.ops_to_not_decompose(ep)

    def transform_for_pre_decomposition(self, exported_program: ExportedProgram) -> Any:
        if self._inner is None:
            return exported_program
        return self._inner.transform_for_pre_decomposition(exported_program)

    def _read_plan(self, result: PartitionResult, refusals: dict[Node, str]) -> list[PlanRow]:
        ids = node_ids(result.tagged_exported_program.graph_module)
        adopt_orphans(list(ids))
        numbers: dict[str, int] = {}
        plan = []
        for node, node_id in ids.items():
            tag = node.meta.get("delegation_tag", "")
            number = numbers.setdefault(tag, len(numbers)) if tag in result.partition_tags else None
            operator = producer(node)[0]
            plan.append(
                PlanRow(
                    node_id=node_id,
                    debug_handle=get_tag(operator, HANDLE),
                    op=op_name(node),
                    inserted=get_tag(operator, ROLE) == INSERTED,
                    is_compute=is_compute(node),
                    et_debug_handle=node.meta.get("debug_handle"),
                    partition=number,
                    reason=None if number is not None else self._reason(node, refusals),
                )
            )
        return plan

    def _reason(self, node: Node, refusals: dict[Node, str]) -> str:
        if self._inner is None:
            return "this target has no delegate"
        if is_getitem(node):
            return "it stays with its operator"
        return refusals.get(node, f"{self._backend.title}'s partitioner did not take it")


def watch(backend: Backend, on_plan: Callable[[list[PlanRow]], None]) -> Partitioner:
    """Under the name of the backend's own class, which ExecuTorch's messages quote."""
    name = type(backend.partitioner()).__name__
    return type(name, (WatchedPartitioner,), {})(backend, on_plan)


class _Planned(BaseException):
    """Stops a lowering once it has been partitioned. No handler for errors may swallow it."""


def make_plan(backend: Backend, program: ExportedProgram) -> list[PlanRow]:
    """Runs the real lowering up to its partitioner, so that the plan is the one it will follow."""

    def stop(plan: list[PlanRow]) -> None:
        raise _Planned(plan)

    try:
        backend.lower(program, WatchedPartitioner(backend, stop))
    except _Planned as planned:
        plan: list[PlanRow] = planned.args[0]
        return plan
    raise RuntimeError(f"{backend.title} lowered the program without calling its partitioner")
