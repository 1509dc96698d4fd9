"""The rows of the tables without tensors. docs/data.md describes each column."""

import math
from dataclasses import dataclass
from typing import Literal

from opgap.configs.targets import FORWARD

Status = Literal["measured", "fused", "unmeasured"]


@dataclass(frozen=True)
class HandleRow:
    """An operator of the float program."""

    debug_handle: int
    op: str
    module: str
    position: int
    source: str
    is_compute: bool
    branch: str | None
    input_handles: tuple[int, ...]
    dtype: str | None
    shape: str | None
    origin: int
    expression: str | None = None
    method: str = FORWARD
    writes: str | None = None
    """The buffer or the input that it stores a value in, as its call ends."""


@dataclass(frozen=True)
class PlanRow:
    """A call node of one target's edge program."""

    node_id: str
    debug_handle: int | None
    op: str
    inserted: bool
    is_compute: bool
    et_debug_handle: int | None
    partition: int | None
    reason: str | None
    rule: str | None = None
    round: int | None = None
    no_op: str | None = None
    operations: int = 0
    border_bytes: int = 0
    inputs: tuple[str, ...] = ()
    symbolic_border: tuple[str, ...] = ()
    method: str = FORWARD
    output_bytes: int = 0
    weight_bytes: int = 0
    """Of the constants that it is the first to read."""

    @property
    def is_own(self) -> bool:
        """It does its operator's work: it is no getitem, and no pass inserted it."""
        return not self.inserted and self.op != "getitem"


@dataclass(frozen=True)
class TimeRow:
    """What one call of a method spends on a partition, a CPU operator or a delegate's kernel."""

    method: str
    instruction: int
    kind: Literal["partition", "operator", "inside", "border"]
    """The last two are parts of the first. A border converts a tensor's layout or dtype."""
    name: str
    ms: float
    partition: int | None = None
    debug_handle: int | None = None
    node_id: str | None = None


@dataclass(frozen=True)
class NodeRow:
    """One output of an edge node that is a part of an operator, as a backend's dump has it."""

    node_id: str
    output_index: int
    debug_handle: int | None
    op: str
    local_sqnr_db: float | None
    local_max_abs_error: float | None
    local_max_steps: float | None
    accumulated_sqnr_db: float | None


@dataclass(frozen=True)
class GapRow:
    """One output of an operator in one cell. A group's figures are on its last operator's row."""

    debug_handle: int
    output_index: int
    op: str
    module: str
    position: int
    source: str
    is_compute: bool
    delegated: bool = False
    partition: int | None = None
    et_debug_handles: tuple[int, ...] = ()
    status: Status = "unmeasured"
    reason: str | None = None
    group_handle: int | None = None
    handles: tuple[int, ...] = ()
    dtype: str | None = None
    local_sqnr_db: float | None = None
    quantization_sqnr_db: float | None = None
    accumulated_sqnr_db: float | None = None
    effect_sqnr_db: float | None = None
    beyond_rounding: bool | None = None
    local_max_abs_error: float | None = None
    local_mean_abs_error: float | None = None
    local_mse: float | None = None
    local_cosine: float | None = None
    local_max_steps: float | None = None
    local_mismatches: int | None = None
    local_nonfinite_mismatches: int | None = None
    accumulated_max_abs_error: float | None = None
    accumulated_mean_abs_error: float | None = None
    accumulated_mse: float | None = None
    accumulated_cosine: float | None = None
    accumulated_max_steps: float | None = None
    accumulated_mismatches: int | None = None
    accumulated_nonfinite_mismatches: int | None = None
    method: str = FORWARD
    call: int | None = None
    writes: str | None = None

    @classmethod
    def blank(cls, row: HandleRow) -> "GapRow":
        named = row.debug_handle, 0, row.op, row.module, row.position, row.source, row.is_compute
        return cls(*named, method=row.method, writes=row.writes)

    @property
    def own_sqnr_db(self) -> float:
        """The worse of its local and quantization gaps: -inf for a NaN, inf if it has neither."""
        if self.status != "measured":
            return math.inf
        if self.local_sqnr_db is None:
            return -math.inf
        return min(
            self.local_sqnr_db,
            math.inf if self.quantization_sqnr_db is None else self.quantization_sqnr_db,
        )


@dataclass(frozen=True)
class ItemRow:
    """One row of a sample's batch, for a model with metrics."""

    sample: int
    name: str
    transcript: str | None
