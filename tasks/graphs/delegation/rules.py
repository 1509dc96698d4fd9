"""The rules that opgap brings."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import ClassVar

from torch.fx import Node

from opgap.artifacts.report.wording import short_op
from opgap.configs.errors import ConfigError
from opgap.tasks.graphs.delegation.partition import Partition
from opgap.tasks.graphs.operators import ancestors, is_helper, module_path, op_name
from opgap.tasks.graphs.tags import HANDLE, INSERTED, MODULE, OP, ROLE, get_tag


@dataclass(frozen=True)
class NeedsCompute:
    """A partition has to hold at least one compute operator."""

    name: ClassVar[str] = "needs_compute"

    def __call__(self, node: Node, partition: Partition) -> str | None:
        if partition.compute:
            return None
        kinds = ", ".join(dict.fromkeys(partition.no_ops.values())) or "conversions"
        return f"its partition computes nothing ({kinds})"


@dataclass(frozen=True)
class MinOperators:
    count: int
    name: ClassVar[str] = "min_operators"

    def __call__(self, node: Node, partition: Partition) -> str | None:
        if len(partition.compute) >= self.count:
            return None
        return f"its partition has {len(partition.compute)} compute operator(s), not {self.count}"


@dataclass(frozen=True)
class MinOperations:
    count: float
    name: ClassVar[str] = "min_operations"

    def __call__(self, node: Node, partition: Partition) -> str | None:
        if partition.operations >= self.count:
            return None
        return f"its partition does {partition.operations:,} operations, not {self.count:,.0f}"


@dataclass(frozen=True)
class MinOperationsPerByte:
    ratio: float
    name: ClassVar[str] = "min_operations_per_byte"

    def __call__(self, node: Node, partition: Partition) -> str | None:
        if partition.operations >= self.ratio * partition.border_bytes:
            return None
        return (
            f"its partition does {partition.operations:,} operations for"
            f" {partition.border_bytes:,} border bytes, fewer than {self.ratio:g} per byte"
        )


@dataclass(frozen=True, kw_only=True)
class _Selector:
    ops: Sequence[str] = ()
    modules: Sequence[str] = ()
    handles: Sequence[int] = ()

    def __post_init__(self) -> None:
        for field in ("ops", "modules", "handles"):
            if isinstance(value := getattr(self, field), str | int):
                object.__setattr__(self, field, [value])

    def __repr__(self) -> str:
        given = (f"{field}={list(value)}" for field, value in vars(self).items() if value)
        return f"{type(self).__name__}({', '.join(given)})"

    def selectors(self) -> list[str]:
        return [
            *(f"op '{op}'" for op in self.ops),
            *(f"module '{glob}'" for glob in self.modules),
            *(f"handle {handle}" for handle in self.handles),
        ]

    def selectors_matching(self, node: Node, by_edge_op: bool = True) -> Iterator[str]:
        if is_helper(node) or get_tag(node, ROLE) == INSERTED:
            return
        # Without tags, as under `to_backend`, ExecuTorch's own records have to do.
        first = [source.target for source in ancestors(node)][-1:]
        ops = [get_tag(node, OP) or "".join(first), op_name(node) if by_edge_op else None]
        spellings = [spelling for op in ops if op for spelling in _spellings(op)]
        parts = (get_tag(node, MODULE) or module_path(node)).split(".")
        paths = [".".join(parts[:end]) for end in range(1, len(parts) + 1)]
        matches = [
            *(any(fnmatchcase(name, op.lower()) for name in spellings) for op in self.ops),
            *(any(fnmatchcase(path, glob) for path in paths) for glob in self.modules),
            *(handle == get_tag(node, HANDLE) for handle in self.handles),
        ]
        yield from (
            text for text, is_match in zip(self.selectors(), matches, strict=True) if is_match
        )


@dataclass(frozen=True, kw_only=True, repr=False)
class KeepOnCpu(_Selector):
    """Withdraws operators by name, by a glob of their module or one around it, or by handle."""

    name: ClassVar[str] = "keep_on_cpu"

    def __call__(self, node: Node, partition: Partition) -> str | None:
        if self.handles and not any(get_tag(other, HANDLE) for other in node.graph.nodes):
            raise ConfigError(
                "This program has no handles. Call opgap.partitioning.mark_handles(program) on it"
                " right after torch.export.export()."
            )
        # The permute of a linear layer's weight is not what a user means by a permute.
        is_visible = partition.no_ops.get(node) != "constant"
        selector = next(self.selectors_matching(node, by_edge_op=is_visible), None)
        return selector and f"it matches {selector}"


@dataclass(frozen=True, kw_only=True, repr=False)
class Operators(_Selector):
    """Chooses operators of an exported program, in the same ways."""

    def __call__(self, node: Node) -> bool:
        return any(self.selectors_matching(node))


def _spellings(op: str) -> list[str]:
    """'aten.relu_.default' is also 'aten.relu_', 'aten::relu_', 'relu_' and 'relu'."""
    packet, short = op.rpartition(".")[0], short_op(op)
    plain = short.strip("_").removesuffix("_copy")
    return [name.lower() for name in (op, packet, packet.replace(".", "::"), short, plain)]
