"""The small values that the engine takes and gives, and the store keeps."""

import math
from collections.abc import Sequence
from typing import Any, Literal

from pydantic import ConfigDict, Field
from typing_extensions import Self

from opgap.artifacts.facts import ModelFacts
from opgap.artifacts.files import PTE
from opgap.artifacts.formats import FORMAT, Record
from opgap.artifacts.report.calls import CallReport, FreeRun, Generation, StateGap
from opgap.artifacts.report.cores import OnArm
from opgap.artifacts.report.cures import Unseen
from opgap.artifacts.report.metrics import Flip, MetricReport
from opgap.artifacts.report.schema import (
    Culprit,
    Estimates,
    OperatorCounts,
    OutputGap,
    RanOn,
    SizeReport,
    StepGap,
    Timing,
    Trial,
)
from opgap.configs.cores import CORES
from opgap.configs.dims import Size
from opgap.configs.targets import FORWARD, Capture


class Tap(Record):
    """A node whose value the tapped program returns, and the operator output that it stands for."""

    node_id: str
    debug_handle: int
    output_index: int
    pattern: str
    """The operator and those that read it. Taps with one pattern disturb a backend alike."""
    is_model_output: bool
    scale: float | None = None
    zero_point: int | None = None
    dtype: str = "float32"
    is_narrowed: bool = False
    """It is int64, and is returned as int32."""
    is_symbolic: bool = False
    """It is a Python number, and is returned as a scalar tensor."""
    method: str = FORWARD

    @property
    def name(self) -> str:
        return f"{self.method}:{self.node_id}"

    @property
    def kind(self) -> Literal["operator", "symbolic"]:
        return "symbolic" if self.is_symbolic else "operator"


class Write(Record):
    """Where a tapped program returns a buffer or an input, as a call has left it."""

    method: str
    name: str
    debug_handle: int
    position: int


class Binary(Record):
    """One program. A method returns written inputs, the model's outputs, taps, and state."""

    runnable: str = PTE
    size_bytes: int | None
    """Of the .pte. None if there is none that could be deployed."""
    is_delegated: bool = True
    is_stateful: bool
    output_positions: tuple[int | None, ...]
    """Where the model's outputs are, counted back from their method's last.

    None for an input that the model writes to, and the program does not.
    """
    writes: tuple[Write, ...] = ()
    taps: tuple[Tap, ...] = ()
    tap_positions: tuple[int, ...] = ()
    passes: int = 1
    """How many programs the taps are divided among."""
    tap_bytes: int = 0
    has_data: bool = False
    """Its weights are in a file of their own."""
    method: str | None = None
    """What it calls the samples' method, if that differs."""
    estimates: Estimates | None = None
    shares_state: bool = True
    """Its methods have one copy of each buffer. Only a user's own program may not."""

    def model_outputs(
        self, model: ModelFacts, method: str, inputs: Sequence[Any], returned: Sequence[Any]
    ) -> list[Any]:
        positions = self.output_positions[model.outputs_of(method)]
        written = model.interfaces[method].written_inputs
        return [
            inputs[written[index - len(positions)]] if at is None else returned[at]
            for index, at in enumerate(positions)
        ]


class Replay(Record):
    """How the shipped program ran."""

    ran_on: RanOn
    device: str
    cpu: str | None = None
    """The emulated core."""
    on_arm: OnArm | None = None
    latency_ms: float | None = None
    timing: Timing | None = None
    why_untimed: str | None = None
    rough_ms: float | None = None
    """Of a call while other jobs ran. None if there is no latency to be had."""
    planned_bytes: int | None = None
    driver: str | None = None
    repeats_differ: bool | None = None
    samples: tuple[int, ...] | None = None
    """Those that ran. None for all."""
    left_out: str | None = None
    """Why the device could not run some."""
    cut_short: dict[int, int] = Field(default={})
    """How many calls were made, of the samples in which the device refused one."""
    free_runs: tuple[FreeRun, ...] = ()
    kernels: dict[str, tuple[str, ...]] | None = None

    @property
    def is_x86(self) -> bool:
        return "x86_64" in self.device

    @property
    def may_compute_in_half(self) -> bool:
        return CORES[self.cpu].has_half if self.cpu in CORES else not self.is_x86

    def samples_of(self, model: ModelFacts) -> tuple[int, ...]:
        return model.samples_at(None) if self.samples is None else self.samples


class TensorCapture(Record):
    """The tensors from taps or from a dump, with a copy of the shipped program's outputs."""

    method: Capture = "taps"
    taps: tuple[Tap, ...]
    is_faithful: bool
    is_exact: bool = False
    has_nodes: bool = False
    has_devtools_files: bool = False
    passes: int = 1
    calls: dict[int, tuple[int, ...]] | None = None
    """By sample, those whose operators it has. None for the first of each."""


class Comparison(Record):
    verdict: Literal["pass", "gap"]
    why_unjudged: str | None = None
    """With it, what has no gap is still no pass."""
    sqnr_db: float | None
    outputs: tuple[OutputGap, ...]
    operators: OperatorCounts
    culprits: tuple[Culprit, ...]
    taps_faithful: bool | None
    captured_by: Capture | None = None
    warnings: tuple[str, ...] = ()
    sizes: tuple[SizeReport, ...] = ()
    by_sample: dict[int, float | None] = Field(default={})
    """Each sample's SQNR."""
    failing_samples: tuple[int, ...] = ()
    """Worst first."""
    trials: tuple[Trial, ...] = ()
    steps: tuple[StepGap, ...] = ()
    has_pictures: bool = True
    calls: tuple[CallReport, ...] = ()
    error_grows: bool | None = None
    state: tuple[StateGap, ...] = ()
    generation: Generation | None = None
    metrics: tuple[MetricReport, ...] = ()
    flips: tuple[Flip, ...] = ()
    unseen: Unseen | None = None
    is_excused: bool = False
    """Only metrics or agreement let it pass, so it matters whether a fault is among the noise."""
    has_reference: bool = False
    """It stored the float model's tensors of calls that only this cell tapped."""

    @property
    def rank_db(self) -> float:
        return -math.inf if self.sqnr_db is None else self.sqnr_db

    def warning(self, text: str) -> Self:
        return self.model_copy(update={"warnings": (text, *self.warnings)})

    @property
    def worst_sample(self) -> int:
        return self.failing_samples[0] if self.failing_samples else 0

    def first_failing_call(self, sample: int) -> int:
        failing = (it.call for it in self.calls if it.sample == sample and it.verdict == "gap")
        return next(failing, 0)


class Checkup(Record):
    """How far this machine gets with a backend."""

    model_config = ConfigDict(serialize_by_alias=True)

    backend: str
    targets: tuple[str, ...] = ()
    can_lower: bool = False
    can_execute: bool = False
    ran_on: RanOn | None = None
    device: str | None = None
    remedy: str | None = Field(default=None, serialization_alias="mend")


class Picture(Record):
    """A culprit's own error on one sample, small enough to draw."""

    shape: tuple[int, ...]
    value_range: tuple[float, float]
    right: tuple[int, ...]
    wrong: tuple[int, ...]
    """Histograms over `value_range`."""
    error_range: tuple[float, float]
    errors: tuple[int, ...]
    nonfinite: int
    error_map: tuple[tuple[float | None, ...], ...]
    """The largest error over the last two axes, pooled. None where a NaN or Inf differs."""
    by_channel: tuple[float | None, ...]
    """The same along axis 1 of a tensor with more than two."""


class Sketch(Record):
    """An operator's tensor on one call, in the float model and on the device."""

    debug_handle: int
    output_index: int
    sample: int
    call: int
    shape: tuple[int, ...]
    value_range: tuple[float, float]
    reference: tuple[int, ...]
    device: tuple[int, ...]
    """Histograms over `value_range`."""
    by_channel: tuple[float, ...]
    """The largest finite error, pooled: along axis 1 of four or more, and else along the last."""
    nonfinite: int
    bounds: tuple[float, float] | None = None
    """What its quantizer can represent."""
    clipped: int = 0
    """How many of the float model's values lie outside of that."""


class Pictures(Record):
    format: int = FORMAT
    by_culprit: tuple[Picture | None, ...] = ()
    by_operator: tuple[Sketch, ...] = ()


class PieceSpec(Record):
    """Which operators to cut out of a model, and with which of its samples."""

    handles: tuple[int, ...] = ()
    samples: tuple[int, ...]
    fixed_size: Size | None
    is_calibrated: bool
    keeps_layouts: bool = True
    only_first_calls: bool = False
    """Of each method."""
    most_calls: int | None = None
