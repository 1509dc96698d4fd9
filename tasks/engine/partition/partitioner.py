"""The partitioner that wraps another."""

import copy
import functools
import itertools
import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from executorch.exir import to_edge_transform_and_lower
from executorch.exir.backend.partitioner import Partitioner, PartitionResult
from torch.export import ExportedProgram
from torch.fx import Node

from opgap.tasks.backends.base import adapters_for
from opgap.tasks.engine.partition.rounds import Negotiation, Withdrawal
from opgap.tasks.engine.partition.tagging import retag
from opgap.tasks.graphs.delegation.constants import Constants
from opgap.tasks.graphs.delegation.partition import Partition, Rule
from opgap.tasks.graphs.delegation.traits import Traits
from opgap.tasks.graphs.operators import (
    call_nodes,
    has_delegates,
    is_edge,
    is_helper,
    module_path,
    op_name,
)
from opgap.tasks.graphs.tags import (
    DELEGATION_TAG,
    INSERTED,
    MODULE,
    OP,
    ROLE,
    SERIAL,
    get_tag,
    set_tag,
)

_SERIALS = itertools.count(1)


class Stopped(BaseException):
    """Ends a lowering once it has been partitioned. No handler for errors may swallow it."""


class ContextPartitioner(Partitioner):
    """Delegates what `partitioner` proposes, less what the rules reject in its partition.

    The rules that the backend needs to be correct are always among them. After a lowering,
    `partitions` lists what was delegated, and `withdrawals` gives the reason for each node that
    was taken back.
    """

    _operator_tag = SERIAL

    def __init__(self, partitioner: Partitioner, rules: Iterable[Rule] = ()) -> None:
        super().__init__()
        self.partitions: list[Partition] = []
        self.withdrawals: dict[Node, Withdrawal] = {}
        self._inner, self._traits = partitioner, _traits_of(partitioner)
        self._rules = [*rules, *self._traits.rules]
        self._weights: dict[str, Any] = {}
        self._whole: set[str] = set()
        """The operators that the backend asked to have undecomposed."""
        self._decomposed: dict[int, Withdrawal] = {}
        """Of those, the withdrawn ones. The CPU may have no kernel for them as they are."""

    def transform_for_pre_decomposition(self, exported_program: ExportedProgram) -> ExportedProgram:
        program: ExportedProgram = self._inner.transform_for_pre_decomposition(exported_program)
        if self._rules:
            self._prepare(program)
        return program

    def ops_to_not_decompose(
        self, ep: ExportedProgram
    ) -> tuple[list[Any], Callable[[Node], bool] | None]:
        # Before ExecuTorch 1.5, this is the first that a partitioner hears of a program.
        if self._rules and self._is_new(ep):
            self._prepare(ep)
        self._weights.update(ep.state_dict)
        ops, keeps = self._inner.ops_to_not_decompose(ep)
        self._whole.update(map(str, ops))
        # Without a filter ExecuTorch decomposes by another route, so none is added needlessly.
        if not self._decomposed:
            return ops, keeps

        def stays_whole(node: Node) -> bool:
            return self._operator_of(node) not in self._decomposed and (not keeps or keeps(node))

        return ops, stays_whole

    def partition(self, exported_program: ExportedProgram) -> PartitionResult:
        # NXP's partitioner reseeds the global generator.
        with torch.random.fork_rng(devices=[]):
            result = self._inner.partition(exported_program)
        program = result.tagged_exported_program
        proposals: dict[str, list[Node]] = defaultdict(list)
        for node in call_nodes(program.graph_module):
            if node.meta.get(DELEGATION_TAG) in result.partition_tags:
                proposals[node.meta[DELEGATION_TAG]].append(node)
        constants = Constants(program, self._weights)
        negotiation = Negotiation(
            self._rules,
            constants,
            lambda nodes: Partition(nodes, program, constants, self._traits.free),
            functools.cache(lambda: list(self._traits.clusters(program))),
            self._decided(program),
            self._traits.pairs_quantizers,
        )
        self.partitions, self.withdrawals = [], {}
        changed: dict[str, Sequence[Partition]] = {}
        for tag, proposal in proposals.items():
            pieces, withdrawn = negotiation.settle(proposal)
            self.partitions += pieces
            self.withdrawals.update(withdrawn)
            changed.update({tag: pieces} if withdrawn else {})
        self._decomposed.update(self._newly_decomposed())
        return retag(result, changed) if changed else result

    def _is_new(self, program: ExportedProgram) -> bool:
        module = program.graph_module
        is_seen = any(is_edge(it) or get_tag(it, self._operator_tag) for it in call_nodes(module))
        is_asked_early = hasattr(Partitioner, "transform_for_pre_decomposition")
        return any(call_nodes(module)) and not (is_asked_early or is_seen or has_delegates(module))

    def _operator_of(self, node: Node) -> int | None:
        """What an ATen operator has in common with the edge nodes that it becomes."""
        is_own = node.op == "call_function" and get_tag(node, ROLE) != INSERTED
        return get_tag(node, self._operator_tag) if is_own and not is_helper(node) else None

    def _decided(self, program: ExportedProgram) -> Mapping[Node, Withdrawal]:
        operators = ((node, self._operator_of(node)) for node in call_nodes(program.graph_module))
        return {node: self._decomposed[key] for node, key in operators if key in self._decomposed}

    def _newly_decomposed(self) -> dict[int, Withdrawal]:
        return {
            key: cause
            for node, cause in self.withdrawals.items()
            if op_name(node) in self._whole
            and (key := self._operator_of(node))
            and key not in self._decomposed
        }

    def _prepare(self, program: ExportedProgram) -> None:
        calls = list(call_nodes(program.graph_module))
        for node in calls:
            set_tag(node, SERIAL, next(_SERIALS))
            set_tag(node, OP, op_name(node))
            set_tag(node, MODULE, module_path(node))
        # Decomposition comes before partitioning, so only a trial run tells what to decompose.
        known = -1
        while known < len(self._decomposed):
            known = len(self._decomposed)
            self._run_dry(copy.deepcopy(program))

    def _run_dry(self, program: ExportedProgram) -> None:
        try:
            options = self._traits.edge_options(program)
            to_edge_transform_and_lower(program, partitioner=[_DryRun(self)], **options)
        except Stopped:
            pass
        except Exception as error:
            # The caller's own passes may be what this program needs. If not, it fails again there.
            logging.getLogger("opgap").warning("The trial partitioning failed: %s", error)


class _DryRun(Partitioner):
    def __init__(self, real: ContextPartitioner) -> None:
        super().__init__()
        self._real = real

    def ops_to_not_decompose(self, ep: ExportedProgram) -> Any:
        return self._real.ops_to_not_decompose(ep)

    def partition(self, exported_program: ExportedProgram) -> PartitionResult:
        self._real.partition(exported_program)
        raise Stopped


def _traits_of(partitioner: Partitioner) -> Traits:
    owners = adapters_for(partitioner, "partitioner_class")
    return next(filter(None, (it.traits(partitioner) for it in owners)), Traits())
