"""How far a cell has come, and the report that follows from it."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from pydantic import Field

from opgap.artifacts.files import (
    DEBUG_BUFFER,
    DEVICE,
    EAGER_OUTPUTS,
    ETDUMP,
    ETRECORD,
    GAPS,
    HANDLES,
    INPUTS,
    NODES,
    PLAN,
    PTD,
    PTE,
    REFERENCE,
    TIMES,
    WEIGHTS_FILE,
)
from opgap.artifacts.formats import FORMAT, Record
from opgap.artifacts.report.cures import Cure
from opgap.artifacts.report.environments import Elsewhere, EnvironmentReport
from opgap.artifacts.report.parts import Verdict
from opgap.artifacts.report.schema import (
    STAGES,
    CellReport,
    Culprit,
    Failure,
    Files,
    OperatorCounts,
    Stage,
    StageStatus,
)
from opgap.artifacts.store.local import Store, Stored
from opgap.artifacts.store.results import (
    Compared,
    Executed,
    Exported,
    Handled,
    Lowered,
    NotRun,
    Partitioned,
)
from opgap.artifacts.store.searches import Diagnosis
from opgap.configs.backends import as_found
from opgap.configs.environments import DEFAULT_ENVIRONMENT
from opgap.configs.foreign_targets import OwnTarget
from opgap.configs.precisions import FP32
from opgap.configs.sweep import Cell

_LOG_DEPTH = 4
"""As in runs/RUN/logs/NAME."""


class Progress(Record):
    """The result of each stage that is done, under the stage's name."""

    format: int = FORMAT
    statuses: dict[Stage, StageStatus] = Field(default={})
    seconds: dict[Stage, float] = Field(default={})
    peak_mb: dict[Stage, int] = Field(default={})
    error: Failure | None = None
    diagnosis: Diagnosis | None = None
    cure: Cure | None = None
    not_run: NotRun | None = None
    wrong_pass: Culprit | None = None
    """Of a cell that could not run. It is a gap all the same."""
    why_no_passes: str | None = None
    """Why its backend's passes could not be checked."""
    environment: EnvironmentReport | None = None
    runtime: EnvironmentReport | None = None
    passes_elsewhere: tuple[Elsewhere, ...] = ()
    export: Exported | None = None
    handles: Handled | None = None
    partition: Partitioned | None = None
    lower: Lowered | None = None
    execute: Executed | None = None
    gap: Compared | None = None

    @property
    def next_stage(self) -> Stage | None:
        """None once the cell has its verdict."""
        return None if self.error or self.not_run else self.first_missing_stage

    @property
    def first_missing_stage(self) -> Stage | None:
        return next((stage for stage in STAGES if getattr(self, stage) is None), None)

    def resolve(self, cell: Cell) -> Cell:
        """With the backend that the user's own lowering has turned out to use."""
        if isinstance(cell.target, OwnTarget) and self.export and (own := self.export.own):
            return replace(
                cell, target=as_found(cell.target, own.backend, own.precision, own.input_dtype)
            )
        return cell

    @property
    def verdict(self) -> Verdict:
        if self.error:
            return "error"
        if self.wrong_pass:
            return "gap"
        return "not_run" if self.gap is None or self.why_not_run else self.gap.verdict

    @property
    def why_not_run(self) -> str | None:
        """A pass is earned: a cell with no gap is still none if something was not judged."""
        if self.gap and self.gap.verdict == "pass" and not self.error:
            return self.gap.why_unjudged
        return self.not_run.reason if self.not_run and not self.wrong_pass else None

    def after(self, stage: Stage, status: StageStatus, result: Record) -> "Progress":
        """With one more stage done. The result of one that was not is a `Failure` or `NotRun`."""
        field = {"failed": "error", "skipped": "not_run"}.get(status, stage)
        update = {stage: None, field: result, "statuses": {**self.statuses, stage: status}}
        return self.model_copy(update=update)

    def costing(self, stage: Stage, seconds: float, peak_bytes: int = 0) -> "Progress":
        """A search counts towards the stage that it follows."""
        peak_mb = max(peak_bytes >> 20, self.peak_mb.get(stage, 0))
        update = {
            "seconds": {**self.seconds, stage: round(self.seconds.get(stage, 0) + seconds, 2)},
            "peak_mb": self.peak_mb | ({stage: peak_mb} if peak_mb else {}),
        }
        return self.model_copy(update=update)

    def before(self, stage: Stage | None) -> "Progress":
        """What a rerun that starts at `stage` takes over. With None, it takes everything."""
        kept = STAGES[: STAGES.index(stage)] if stage else STAGES
        done = {name: getattr(self, name) for name in kept}
        cure = self.cure if "handles" in kept else None
        return Progress(
            statuses=dict.fromkeys(kept, "cached"),
            cure=cure,
            environment=self.environment,
            runtime=self.runtime,
            **done,
        )


def entries_in(value: object) -> Iterator[Stored]:
    """Every entry of the store that a record refers to."""
    if isinstance(value, Stored):
        yield value
    if isinstance(value, Record | dict):
        value = tuple(dict(value).values())
    if isinstance(value, tuple):
        for item in value:
            yield from entries_in(item)


def report_cell(store: Store, cell: Cell, progress: Progress) -> CellReport:
    cell = progress.resolve(cell)
    fields: dict[str, Any] = {}
    warnings: list[str] = []
    if exported := progress.export:
        calibrates = cell.target.is_calibrated and not (exported.is_quantized or exported.own)
        reused = (
            calibrates
            and not cell.target.quantizes_only_layers
            and not exported.inputs.calibration_samples
        )
        inputs = exported.inputs.model_copy(update={"calibrated_on_test_samples": reused})
        fields.update(inputs=inputs, fingerprint=exported.fingerprint)
        fields.update(compared_with=exported.reference_precision)
        warnings += (*exported.warnings, *(exported.own.warnings if exported.own else ()))
    if handled := progress.handles:
        fields.update(operators=OperatorCounts(total=handled.operators))
    if partitioned := progress.partition:
        fields.update(
            undelegated=partitioned.partitions == 0,
            partitions=partitioned.partitions,
            border_bytes=partitioned.border_bytes,
            differs_from_stock=partitioned.departure is not None,
            departure=partitioned.departure,
        )
        warnings += partitioned.warnings
    if shipped := progress.lower and progress.lower.shipped:
        fields.update(program_bytes=shipped.size_bytes, estimates=shipped.estimates)
    if executed := progress.execute:
        fields.update(_shared_with_the_report(executed.shipped))
        passes = executed.tapped.passes if executed.tapped else None
        # Another fixed size may have been tapped.
        is_spared = executed.is_spared and not (progress.gap and progress.gap.captured_by)
        fields.update(taps_spared=is_spared, tap_passes=passes)
        warnings += _execution_warnings(executed, is_said=bool(progress.why_not_run))
    if compared := progress.gap:
        fields.update(_shared_with_the_report(compared))
        warnings += compared.warnings
    if diagnosis := progress.diagnosis:
        trials = diagnosis.search.trials if diagnosis.search else ()
        fields.update(sizes=diagnosis.sizes, culprits=diagnosis.culprits, trials=trials)
        warnings += _search_warnings(diagnosis)
    fields |= {"culprits": [progress.wrong_pass]} if progress.wrong_pass else {}
    warnings += _pass_warnings(progress)
    if progress.next_stage:
        warnings.append(f"The run stopped before this cell's {progress.next_stage} stage ended.")
    environment = progress.environment or EnvironmentReport(
        name=cell.target.environment or DEFAULT_ENVIRONMENT
    )
    problems = (it.problem for it in (environment, progress.runtime) if it and it.problem)
    warnings += (it for it in dict.fromkeys(problems) if it != progress.why_not_run)
    fields["culprits"] = [
        it.model_copy(
            update={"advice": " ".join([*map(str, progress.passes_elsewhere[:1]), it.advice])}
        )
        for it in fields.get("culprits", ())
    ]
    args = cell.model.args
    return CellReport(
        model=cell.model.name,
        target=cell.target.name,
        source=cell.model.source,
        verdict=progress.verdict,
        expected=cell.expected,
        environment=environment,
        runtime_environment=progress.runtime,
        passes_elsewhere=progress.passes_elsewhere,
        limit_db=cell.limit_db(exported.precision if exported else FP32),
        options=cell.target.lowering_options() | ({"args": [*args]} if args else {}),
        stages={stage: progress.statuses.get(stage, "skipped") for stage in STAGES},
        seconds=progress.seconds,
        peak_mb=progress.peak_mb,
        error=progress.error and _with_its_log_in(store, progress.error),
        cure=_verified(progress),
        not_run_reason=progress.why_not_run,
        files=Files(
            **{
                field: store.file_uri(stored, name)
                for field, (stored, name) in cell_files(progress).items()
            }
        ),
        warnings=tuple(warnings),
        **fields,
    )


def _shared_with_the_report(result: Record) -> dict[str, Any]:
    shared = CellReport.model_fields.keys() - {"verdict", "warnings"}
    return {name: value for name, value in result if name in shared}


def _with_its_log_in(store: Store, error: Failure) -> Failure:
    """The store may have moved since."""
    log = error.log and store.uri("/".join(error.log.split("/")[-_LOG_DEPTH:]))
    return error.model_copy(update={"log": log})


def _verified(progress: Progress) -> Cure | None:
    cure, compared = progress.cure, progress.gap
    if cure is None or compared is None:
        return cure
    unseen = [sqnr for sample, sqnr in compared.by_sample.items() if sample in cure.unseen_samples]
    known = [sqnr for sqnr in unseen if sqnr is not None]
    update = {
        "unseen_sqnr_db": min(known) if known and known == unseen else None,
        "unseen": compared.unseen if cure.unseen_samples else None,
        "quantized_weight_share": progress.partition and progress.partition.quantized_weight_share,
    }
    return cure.model_copy(update=update)


def _search_warnings(diagnosis: Diagnosis) -> Iterator[str]:
    search = diagnosis.search
    if search is None:
        if diagnosis.breakdown:
            yield f"The search for the failure's cause failed: {diagnosis.breakdown}"
    elif search.blames_everything:
        yield "Every piece of the model fails, so no operator is at fault. Try 'opgap doctor'."
    elif not search.is_complete:
        yield "The search for the failure's cause ran out of time. Raise 'search_s', and rerun."
    elif not diagnosis.culprits:
        yield (
            "No piece of the model fails this way on its own. So the cause may be the model's"
            " arguments, its outputs, or the device."
        )


def _pass_warnings(progress: Progress) -> Iterator[str]:
    if progress.wrong_pass and progress.not_run:
        yield f"The program itself did not run. {progress.not_run.reason}"
    if progress.why_no_passes:
        yield f"The backend's passes could not be checked: {progress.why_no_passes}"


def _execution_warnings(executed: Executed, is_said: bool) -> Iterator[str]:
    if executed.shipped.repeats_differ:
        yield "The same inputs gave different outputs when they were run again."
    if executed.shipped.left_out and not is_said:
        what = "Later calls" if executed.shipped.cut_short else "Some sizes"
        yield f"{what} were not run. {executed.shipped.left_out}"
    if executed.shipped.why_untimed:
        yield f"It could not be timed: {executed.shipped.why_untimed}"
    if executed.dump_failure:
        yield f"There is no ETDump: {executed.dump_failure}"


def cell_files(progress: Progress) -> dict[str, tuple[Stored, str]]:
    """The entry and file name behind each of the report's `files` that the cell has."""
    device: Stored | None = progress.gap.tensors if progress.gap else None
    if device is None and progress.execute and progress.execute.shipped.samples != ():
        device = progress.execute.tapped or progress.execute.shipped
    compared, shipped = progress.gap, progress.lower.shipped if progress.lower else None
    dumped = progress.execute.dumped if progress.execute else None
    ran = progress.execute.shipped if progress.execute else None
    with_nodes = dumped if dumped and dumped.has_nodes else None
    for_devtools = dumped if dumped and dumped.has_devtools_files else None
    files = {
        "program": (shipped if shipped and shipped.size_bytes else None, PTE),
        "program_data": (shipped if shipped and shipped.has_data else None, PTD),
        "weights": (progress.partition.weights if progress.partition else None, WEIGHTS_FILE),
        "reference": (progress.handles, REFERENCE),
        "later_reference": (compared if compared and compared.has_reference else None, REFERENCE),
        "device": (device, DEVICE),
        "float_outputs": (progress.export if progress.handles else None, EAGER_OUTPUTS),
        "outputs": (ran if ran and ran.samples != () else None, DEVICE),
        "gaps": (progress.gap, GAPS),
        "handles": (progress.handles, HANDLES),
        "plan": (
            None if progress.partition and progress.partition.no_plan else progress.partition,
            PLAN,
        ),
        "times": (progress.execute.shipped.times if progress.execute else None, TIMES),
        "inputs": (progress.export, INPUTS),
        "nodes": (with_nodes, NODES),
        "node_tensors": (with_nodes, DEVICE),
        "etrecord": (
            progress.lower.recorded if progress.lower and for_devtools else None,
            ETRECORD,
        ),
        "etdump": (for_devtools, ETDUMP),
        "debug_buffer": (for_devtools, DEBUG_BUFFER),
    }
    return {field: (stored, name) for field, (stored, name) in files.items() if stored}
