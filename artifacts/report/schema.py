"""The report of a run. docs/data.md describes each field."""

from collections.abc import Collection
from datetime import datetime
from typing import Any, Literal

from pydantic import Field, JsonValue, field_validator

from opgap.artifacts.formats import FORMAT
from opgap.artifacts.report.calls import CallReport, FreeRun, Generation, StateGap
from opgap.artifacts.report.cores import OnArm
from opgap.artifacts.report.cures import Cure, Standing
from opgap.artifacts.report.environments import Elsewhere, EnvironmentReport, Step
from opgap.artifacts.report.metrics import Flip, MetricReport
from opgap.artifacts.report.parts import ReportPart, Verdict
from opgap.configs.dims import Size
from opgap.configs.environments import DEFAULT_ENVIRONMENT
from opgap.configs.gates import Gate, Margins
from opgap.configs.secrets import with_stars
from opgap.configs.targets import FORWARD, Capture

Stage = Literal["export", "handles", "partition", "lower", "execute", "gap"]
STAGES: tuple[Stage, ...] = ("export", "handles", "partition", "lower", "execute", "gap")
StageStatus = Literal["ran", "cached", "failed", "skipped"]
StepKind = Literal["export", "quantization", "to_edge", "pass", "backend"]
Cause = Literal["backend", "interaction", "quantization", "overflow", "export", "crash", "pass"]
ChangeKind = Literal[
    "newly_failing", "fixed", "worse", "better", "less_delegated", "slower", "larger"
]
FLOAT_MODEL = "float32"
_GATE_OF = {"newly_failing": "worse", "less_delegated": "less-delegated"}
CheckKind = Literal["tensor", "part", "decision", "token", "metric"]
Party = Literal["model", "backend", "machine", "opgap"]
RanOn = Literal["host", "emulator", "ir", "device"]


class Culprit(ReportPart):
    handles: tuple[int, ...]
    ops: tuple[str, ...]
    modules: tuple[str, ...]
    source: str
    cause: Cause
    effect_sqnr_db: float | None
    sample: int
    finding: str
    advice: str
    overflow_value: float | None = None
    sizes: tuple[Size, ...] = ()
    """Of a dynamic model, those at which it fails."""
    reads_unset_buffer: bool = False
    """It reads a mutable buffer whose initial value the program lacks."""
    is_cut_out: bool = False
    """It was found by running it apart from the model, so its effect there is not known."""
    pass_name: str | None = Field(default=None, alias="pass")
    effect_kl: float | None = None
    """Of a model that generates, over all positions of that call."""
    saturates: bool = False
    """Its values leave the range that a quantizer was calibrated for."""
    method: str = FORWARD
    first_call: int = 0
    """The first call of its sample whose outputs it makes wrong."""
    kernels: tuple[str, ...] = ()
    """The libraries that ran what no delegate took of it, as far as that is known."""
    is_rounding: bool = False
    """Its kernel is right, and its precision does the harm."""
    half_sum: int | None = None
    """The products that the device adds up in fp16, if that is the harm. 0 for lost tiny values."""
    fails_alone: bool | None = None
    """Cut out of the model and run on the backend. None if that was not tried."""
    misreads_strides: bool = False
    """It is right once the model's inputs are contiguous."""
    is_hidden: bool = False
    """The outputs of these samples do not show it."""

    @property
    def blames_a_kernel(self) -> bool:
        is_excused = self.is_rounding or self.reads_unset_buffer or not self.handles
        return self.cause in ("backend", "interaction") and not is_excused


class StepGap(ReportPart):
    """The outputs after one step of the user's own lowering, against the model's."""

    name: str
    kind: StepKind
    sqnr_db: float | None
    lost_them: bool = False
    """It is a step at which a failing cell lost its numbers."""


class Trial(ReportPart):
    """One step of a search: a piece of the model, lowered and run alone."""

    handles: tuple[int, ...]
    outcome: str


class SizeReport(ReportPart):
    dims: Size
    verdict: Verdict
    sqnr_db: float | None = None
    samples: tuple[int, ...] = ()
    problem: str | None = None


class OperatorCounts(ReportPart):
    total: int = 0
    measured: int = 0
    delegated: int = 0


class CheckReport(ReportPart):
    """One way in which an output was judged."""

    kind: CheckKind
    name: str = ""
    """Of the metric or the part."""
    calls: int
    problem: str | None = None
    sqnr_db: float | None = None
    """Of a part."""


class OutputGap(ReportPart):
    name: str
    sqnr_db: float | None
    max_abs_error: float | None
    problem: str | None
    agreement: float | None = None
    """Of integers that are judged by it, the share that equals the float model's."""
    checks: tuple[CheckReport, ...] = ()


class InputSummary(ReportPart):
    origin: Literal["example", "files", "random"]
    samples: int
    resized_samples: int = 0
    """Of `samples`, those that were made to try other sizes."""
    added_samples: int = 0
    """Of `samples`, those that were made because the given ones are constant."""
    calibration_samples: int = 0
    calibrated_on_test_samples: bool = False


class Failure(ReportPart):
    stage: Stage
    message: str
    whose: Party | None = None
    log: str | None = None


class Departure(ReportPart):
    """How rules changed the program from the one that the backend's partitioner gives alone."""

    summary: str
    recipe: str
    """Python that gives the same partitions in the user's own script."""


class Files(ReportPart):
    program: str | None = None
    program_data: str | None = None
    weights: str | None = None
    reference: str | None = None
    later_reference: str | None = None
    device: str | None = None
    float_outputs: str | None = None
    outputs: str | None = None
    gaps: str | None = None
    handles: str | None = None
    plan: str | None = None
    times: str | None = None
    inputs: str | None = None
    nodes: str | None = None
    node_tensors: str | None = None
    etrecord: str | None = None
    etdump: str | None = None
    debug_buffer: str | None = None


class Fingerprint(ReportPart):
    """What a result depends on."""

    graph: str
    weights: str
    inputs: str
    versions: dict[str, str]


class Estimates(ReportPart):
    """What a compiler expects the delegates to cost on the hardware. Nothing was measured."""

    by: str
    system: str
    cycles: int
    milliseconds: float
    memory_bytes: dict[str, int]


class Timing(ReportPart):
    """How a latency was measured. Nine calls in ten took no longer than `p90_ms`."""

    fastest_ms: float
    p90_ms: float
    repeats: int
    device: str
    threads: int | None = None
    program: str
    """A digest of its bytes, or of an import's ETRecord."""


class CellReport(ReportPart):
    model: str
    target: str
    source: str = ""
    verdict: Verdict
    expected: str
    environment: EnvironmentReport = EnvironmentReport(name=DEFAULT_ENVIRONMENT)
    runtime_environment: EnvironmentReport | None = None
    """Only where the target names the one that runs its program."""
    passes_elsewhere: tuple[Elsewhere, ...] = ()
    ran_on: RanOn | None = None
    cpu: str | None = None
    """The emulated core that it ran on."""
    on_arm: OnArm | None = None
    sqnr_db: float | None = None
    limit_db: float
    compared_with: str = FLOAT_MODEL
    taps_faithful: bool | None = None
    captured_by: Capture | None = None
    taps_spared: bool = False
    """Only failing cells were tapped, and this was none."""
    tap_passes: int | None = None
    differs_from_stock: bool = False
    departure: Departure | None = None
    undelegated: bool | None = None
    partitions: int | None = None
    border_bytes: int | None = None
    not_run_reason: str | None = None
    stages: dict[Stage, StageStatus]
    operators: OperatorCounts = OperatorCounts()
    culprits: tuple[Culprit, ...] = ()
    sizes: tuple[SizeReport, ...] = ()
    trials: tuple[Trial, ...] = ()
    steps: tuple[StepGap, ...] = ()
    calls: tuple[CallReport, ...] = ()
    error_grows: bool | None = None
    state: tuple[StateGap, ...] = ()
    free_runs: tuple[FreeRun, ...] = ()
    generation: Generation | None = None
    metrics: tuple[MetricReport, ...] = ()
    flips: tuple[Flip, ...] = ()
    cure: Cure | None = None
    error: Failure | None = None
    files: Files = Files()
    outputs: tuple[OutputGap, ...] = ()
    inputs: InputSummary | None = None
    warnings: tuple[str, ...] = ()
    device: str | None = None
    driver: str | None = None
    kernels: dict[str, tuple[str, ...]] | None = None
    """By library, the operators outside the delegates. None if it is not known what ran them."""
    latency_ms: float | None = None
    timing: Timing | None = None
    repeats_differ: bool | None = None
    program_bytes: int | None = None
    planned_bytes: int | None = None
    estimates: Estimates | None = None
    seconds: dict[Stage, float]
    peak_mb: dict[Stage, int] = Field(default={})
    fingerprint: Fingerprint | None = None
    options: dict[str, JsonValue] = Field(default={})

    @field_validator("options")
    @classmethod
    def _hide_secrets(cls, options: dict[str, Any]) -> dict[str, Any]:
        """Also those of a baseline that was saved with them."""
        return options | ({"args": with_stars(options["args"])} if "args" in options else {})

    @property
    def name(self) -> str:
        return f"{self.model}/{self.target}"

    @property
    def standing(self) -> Standing:
        shared = self.model_dump(include=set(Standing.model_fields))
        kl = self.generation.kl if self.generation else None
        shared["sqnr_db"] = self.lowest_db
        return Standing(**shared, delegated=self.operators.delegated, kl=kl)

    @property
    def figure(self) -> tuple[str, float | None]:
        """The one that a user weighs against size, and its name."""
        if metric := min(self.metrics, key=lambda it: not it.has_limit, default=None):
            return metric.name, metric.device
        if self.generation:
            return "KL", self.generation.kl
        shares = [it.agreement for it in self.outputs if it.agreement is not None]
        is_all = shares and len(shares) == len(self.outputs)
        return ("agreement", min(shares)) if is_all else ("SQNR, dB", self.lowest_db)

    @property
    def lowest_db(self) -> float | None:
        """The SQNR of its worst output, or of a part that is worse and that no metric judges."""
        levels = [
            check.sqnr_db
            for output in self.outputs
            for check in output.checks
            if check.problem or all(it.kind != "metric" for it in output.checks)
            if check.sqnr_db is not None
        ]
        return None if self.sqnr_db is None else min([self.sqnr_db, *levels])

    @property
    def has_sequences(self) -> bool:
        return any(call.call for call in self.calls)

    @property
    def is_incomplete(self) -> bool:
        """It did not run, or not all of its calls did."""
        return "not_run" in (self.verdict, *(call.verdict for call in self.calls))

    @property
    def is_unexpected(self) -> bool:
        return self.verdict in ("gap", "error") and self.verdict != self.expected

    @property
    def passes_unexpectedly(self) -> bool:
        return self.verdict == "pass" and self.expected != "pass"


class MovedOperator(ReportPart):
    handles: tuple[int, ...]
    """In the later cell, unless only the earlier one has the operator."""
    ops: tuple[str, ...]
    modules: tuple[str, ...]
    source: str
    what: str


class Change(ReportPart):
    """How a cell differs from an earlier one."""

    model: str
    target: str
    baseline_run: str
    baseline_target: str
    kinds: tuple[ChangeKind, ...]
    details: tuple[str, ...]
    operators: tuple[MovedOperator, ...]
    differences: tuple[str, ...]
    """What else changed: weights, graph, inputs, versions, device or options."""
    figures: str = ""
    """The cell's result before and after, whether or not that passed a margin."""
    renamed: tuple[tuple[str, str], ...] = ()
    """The earlier and the later path of each module that has kept its place in the graph."""
    made_by: Step | None = None
    """Between two releases, the step that makes the difference."""
    why_not_timed: str | None = None
    """Why the two latencies cannot be compared, if either cell has one."""

    @property
    def name(self) -> str:
        return f"{self.model}/{self.target}"

    @property
    def is_news(self) -> bool:
        return bool(self.kinds or self.renamed)

    def trips(self, gates: Collection[Gate]) -> bool:
        return any(_GATE_OF.get(kind, kind) in gates for kind in self.kinds)


class Unjudged(ReportPart):
    """A cell that the gate was asked to judge, and could not."""

    model: str
    target: str
    reason: str
    baseline_run: str | None = None

    @property
    def name(self) -> str:
        return f"{self.model}/{self.target}"


class OperatorTable(ReportPart):
    """What a comparison needs of a cell's gap table."""

    sources: tuple[str, ...]
    lines: tuple[str, ...]
    """CSV, with its headings first."""


class Report(ReportPart):
    format: int = FORMAT
    run: str
    parent: str | None = None
    first_run: str | None = None
    """For a rerun, the run that its chain of parents starts from."""
    is_fix: bool = False
    """It comes from `opgap fix`, so later nights are not compared with it."""
    flow_run_id: str | None = None
    sweep: str
    started: datetime
    finished: datetime | None = None
    cells: tuple[CellReport, ...] = ()
    changes: tuple[Change, ...] = ()
    unjudged: tuple[Unjudged, ...] = ()
    html: str | None = None
    fail_on: tuple[Gate, ...] = ()
    margins: Margins = Margins()
    operator_tables: dict[str, OperatorTable] = Field(default={})

    @property
    def night(self) -> str:
        """A run and its reruns are one night."""
        return self.first_run or self.run

    @property
    def gate_failures(self) -> set[str]:
        """The names of the cells for which the gate fails. The run may lack some."""
        return {it.name for it in self.failing_changes()} | {it.name for it in self.unjudged}

    @property
    def has_judged_nothing(self) -> bool:
        return all(cell.verdict == "not_run" for cell in self.cells)

    def fails(self, strict: bool = False) -> bool:
        return bool(self.failing_cells(strict) or self.unjudged)

    def failing_cells(self, strict: bool = False) -> list[CellReport]:
        """Those that could not run fail it with `strict`, or if there are no others."""
        stopped, strict = self.gate_failures, strict or self.has_judged_nothing
        return [
            cell
            for cell in self.cells
            if cell.is_unexpected or cell.name in stopped or (strict and cell.is_incomplete)
        ]

    def failing_changes(self) -> list[Change]:
        return [change for change in self.changes if change.trips(self.fail_on)]

    def change_of(self, cell: CellReport) -> Change | None:
        return next((change for change in self.changes if change.name == cell.name), None)
