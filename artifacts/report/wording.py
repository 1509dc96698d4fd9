"""How a cell is put into words, the same in every place that shows one."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from opgap.artifacts.report.blocks import Tone
from opgap.artifacts.report.metrics import MetricReport
from opgap.artifacts.report.schema import (
    FLOAT_MODEL,
    CellReport,
    Culprit,
    Estimates,
    Failure,
    MovedOperator,
    Report,
)
from opgap.artifacts.tables.rows import GapRow, HandleRow, PlanRow
from opgap.configs.dims import Size, size_text

_MOST_LISTED = 6
_MOST_SIZES_LISTED = 16
_PARTIES = {
    "model": "The model, its samples or its settings are at fault.",
    "backend": "ExecuTorch or its backend is at fault.",
    "machine": "The machine or a limit on it is at fault, which says nothing about the model.",
    "opgap": "opgap is at fault, and not the model. Please report it, with the log.",
}
_NOT_TRIED = " It was not tried outside the model."


def decibels(value: float | None) -> str:
    return "-" if value is None else "exact" if value >= 200 else f"{value:.1f}"


def gap_text(row: GapRow, gap: str) -> str:
    """`gap` is local, quantization, accumulated or effect."""
    value = getattr(row, f"{gap}_sqnr_db")
    is_broken = value is None and getattr(row, f"{gap}_nonfinite_mismatches", None)
    return "NaN/Inf" if is_broken else decibels(value)


def kl_text(value: float | None) -> str:
    return "NaN/Inf" if value is None or math.isinf(value) else f"{value:.3g}"


def metric_text(value: float | None) -> str:
    if value is None or not math.isfinite(value):
        return "NaN/Inf"
    return (
        f"{value:.4f}" if 0.001 <= abs(value) <= 10 else f"{value:.{2 if abs(value) < 1 else 4}g}"
    )


def limit_text(metric: MetricReport) -> str:
    way, end = ("rise", "most") if metric.lower_is_better else ("drop", "least")
    limits = [] if metric.max_worsening is None else [f"may {way} by {metric.max_worsening:g}"]
    limits += [] if metric.bound is None else [f"has to be at {end} {metric.bound:g}"]
    return " and ".join(limits)


def leading_metric(cell: CellReport) -> MetricReport | None:
    return min(cell.metrics, key=lambda it: (it.holds, not it.has_limit), default=None)


def verdict_text(cell: CellReport) -> str:
    """As in 'gap 16.0 dB (expected)'."""
    detail = f" at {cell.error.stage}" if cell.error else _figure_text(cell)
    if made := cell.is_incomplete and sum(call.verdict != "not_run" for call in cell.calls):
        detail += f" in {made} of {len(cell.calls)} calls" * (made < len(cell.calls))
    if cell.outputs and cell.compared_with != FLOAT_MODEL:
        detail += f" against the {cell.compared_with} model"
    expected = " (expected)" if cell.verdict == cell.expected != "pass" else ""
    return f"{cell.verdict}{detail}{expected}"


def _figure_text(cell: CellReport) -> str:
    """The one that decides the verdict."""
    metric, failing = leading_metric(cell), [it for it in cell.outputs if it.problem]
    if cell.culprits and all(culprit.is_hidden for culprit in cell.culprits):
        return " in an operator"
    if metric and not (failing and metric.holds):
        return f" {metric.name.rpartition(':')[2]} {metric_text(metric.device)}"
    if cell.outputs and all(output.agreement is not None for output in cell.outputs):
        return f" {min(output.agreement or 0 for output in cell.outputs):.1%} agree"
    if cell.generation:
        return f" {cell.generation.top1_agreement:.0%} top-1, KL {kl_text(cell.generation.kl)}"
    if cell.sqnr_db is None:
        return " NaN/Inf" * any("NaN" in (output.problem or "") for output in cell.outputs)
    if {it.kind for each in failing for it in each.checks if it.problem} == {"part"}:
        return f" {decibels(cell.lowest_db)} dB in a part"
    return " exact" if cell.sqnr_db >= 200 else f" {cell.sqnr_db:.1f} dB"


def tone(cell: CellReport) -> Tone:
    """How a verdict is coloured."""
    if cell.verdict in ("pass", "not_run"):
        return "good" if cell.verdict == "pass" else "idle"
    return "bad" if cell.is_unexpected else "known"


def facts_text(cell: CellReport) -> str:
    counts = cell.operators
    taps = {True: "faithful", False: "not faithful", None: "missing"}[cell.taps_faithful]
    taps = "imported" if cell.captured_by and cell.taps_faithful is None else taps
    taps = "not needed" if cell.taps_spared else taps
    method, partitions = (cell.captured_by or "taps").title(), ""
    if cell.partitions:
        partitions = f" in {cell.partitions} partition(s)"
    samples = sum(len(size.samples) for size in cell.sizes) or (
        cell.inputs.samples if cell.inputs else 0
    )
    samples = cell.on_arm.samples if cell.on_arm and cell.cpu else samples
    inside = (
        f"{counts.measured} measured, {counts.delegated} delegated{partitions}. {method} {taps}"
    )
    return (
        f"{counts.total} compute operators: {inside if cell.files.plan else 'none measured'}."
        f" {samples} sample(s) on {cell.ran_on}: {cell.device}."
        + (f" {program_text(cell)}" if program_text(cell) else "")
        + (f" {estimates_text(cell.estimates)}" if cell.estimates else "")
        + (f" CPU kernels: {kernels_text(cell.kernels)}." if cell.kernels else "")
    )


def ms_text(ms: float) -> str:
    return f"{ms:.0f}" if ms >= 100 else f"{ms:.3g}" if ms >= 0.01 else f"{ms:.3f}"


def program_text(cell: CellReport) -> str:
    """Its latency, its size and its memory."""
    parts = [f"{ms_text(cell.latency_ms)} ms"] if cell.latency_ms is not None else []
    if timing := cell.timing:
        threads = f" on {timing.threads} thread(s)" if timing.threads else ""
        parts[0] += (
            f"{threads} (90% of {timing.repeats} calls took {ms_text(timing.fastest_ms)} to"
            f" {ms_text(timing.p90_ms)})"
        )
    parts += [f"{cell.program_bytes:,} bytes"] if cell.program_bytes else []
    parts += [f"{cell.planned_bytes:,} bytes of planned memory"] if cell.planned_bytes else []
    return f"Shipped program: {', '.join(parts)}." if parts else ""


def estimates_text(estimates: Estimates) -> str:
    memory = "".join(f", {size:,} bytes of {name}" for name, size in estimates.memory_bytes.items())
    return (
        f"{estimates.by} estimates the delegates at {estimates.cycles:,} cycles"
        f" ({estimates.milliseconds:.3g} ms){memory}, on {estimates.system}."
    )


def kernels_text(kernels: Mapping[str, Sequence[str]]) -> str:
    """As in 'optimized for add, mm; portable for relu'."""
    names = {
        library: [*dict.fromkeys(short_op(it.replace("::", ".")) for it in operators)]
        for library, operators in kernels.items()
    }
    return "; ".join(f"{library} for {listed(each, ', ')}" for library, each in names.items())


def short_source(text: str) -> str:
    """A path, or a source line that starts with one, without the part that the reader knows."""
    _, in_library, inside = text.partition("/site-packages/")
    return inside if in_library and ": " in inside else text.removeprefix(f"{Path.cwd()}/")


def count_text(report: Report) -> str:
    counts = Counter(
        f"expected {cell.verdict}" if cell.verdict == cell.expected != "pass" else cell.verdict
        for cell in report.cells
    )
    said = ", ".join(f"{count} {verdict}" for verdict, count in counts.items())
    return said + ", so nothing was judged" * report.has_judged_nothing


def whose_text(error: Failure) -> str:
    """Empty for a run from before errors had a party."""
    return _PARTIES.get(error.whose or "", "")


def problem_text(cell: CellReport) -> str:
    """Why the cell is no pass."""
    if cell.error:
        return f"{cell.error.message}\n{whose_text(cell.error)}".rstrip()
    if cell.not_run_reason:
        return cell.not_run_reason
    if missed := [it for it in cell.metrics if not it.holds]:
        return "; ".join(
            f"{it.name} goes from {metric_text(it.reference)} to {metric_text(it.device)}, and"
            f" {limit_text(it)}"
            for it in missed
        )
    failing = [output for output in cell.outputs if output.problem]
    if cell.verdict == "gap" and not cell.ran_on and any(it.pass_name for it in cell.culprits):
        return "one of the backend's passes changes the results, in PyTorch"
    if cell.verdict == "gap" and not failing:
        what = "metrics" if cell.metrics else "tokens" if cell.generation else "outputs"
        overflows = all(culprit.cause == "overflow" for culprit in cell.culprits)
        how = "leaves the range of fp16" if overflows else "is wrong beyond rounding"
        return f"the {what} meet their limits, but an operator {how}"
    if len(cell.outputs) == 1 and failing:
        return str(failing[0].problem)
    return listed([f"output {output.name}: {output.problem}" for output in failing], "; ")


def culprit_text(culprit: Culprit | MovedOperator) -> str:
    """As in 'conv2d + relu in modules 2, 3 (handles 3, 4)'."""
    if not culprit.handles:
        return "an operator that was not located"
    return _placed(culprit.ops, culprit.modules, culprit.handles)


def cause_text(culprit: Culprit) -> str:
    return f"cause: {culprit.cause}{f' ({culprit.pass_name})' if culprit.pass_name else ''}"


def steps_text(cell: CellReport) -> str:
    """As in 'export exact, Fold 16.0 dB (lost here), XNNPACK 16.0 dB', without idle passes."""
    shown, before = [], ""
    for step in cell.steps:
        figure = decibels(step.sqnr_db) + " dB" * (decibels(step.sqnr_db) != "exact")
        figure = "broken" if step.sqnr_db is None else figure
        if step.lost_them or figure != before or step.kind not in ("pass", "to_edge"):
            shown.append(f"{step.name} {figure}{' (lost here)' * step.lost_them}")
        before = figure
    idle = len(cell.steps) - len(shown)
    return ", ".join(shown) + (f". {idle} other step(s) changed nothing." if idle else ".")


def operators_text(rows: Sequence[HandleRow]) -> str:
    rows = [row for row in rows if row.is_compute] or rows
    modules = [*dict.fromkeys(row.module for row in rows)]
    return _placed([row.op for row in rows], modules, [row.debug_handle for row in rows])


def _placed(ops: Sequence[str], modules: Sequence[str], handles: Sequence[int]) -> str:
    names = _counted("module", [module or "(root)" for module in modules])
    numbers = _counted("handle", [str(handle) for handle in handles])
    return f"{listed([short_op(op) for op in ops], ' + ')} in {names} ({numbers})"


def first_culprit_text(cell: CellReport) -> str:
    """One line for a cell that is no pass."""
    said = problem_text(cell).partition("\n")[0] or verdict_text(cell)
    if cell.culprits:
        said = f"{culprit_text(cell.culprits[0])}, {cause_text(cell.culprits[0])}"
    return "".join([said, *(f". {it}" for it in cell.passes_elsewhere[:1])])


def _effect_text(culprit: Culprit) -> str:
    who = "The pass" if culprit.cause == "pass" else "Alone, it"
    if culprit.is_hidden:
        return "These samples hide that from the outputs, and others may not."
    if culprit.effect_sqnr_db is None:
        return f"{who} breaks the outputs."
    if culprit.effect_kl is not None:
        return f"{who} gives a KL of {kl_text(culprit.effect_kl)}."
    return f"{who} leaves the outputs at {culprit.effect_sqnr_db:.1f} dB."


def sizes_text(sizes: Sequence[Size]) -> str:
    """As in 'length=3, 5, 7'."""
    if all(len(size) == 1 for size in sizes):
        values = [str(value) for size in sizes for value in size.values()]
        return f"{next(iter(sizes[0]))}={listed(values, ', ', _MOST_SIZES_LISTED)}"
    return listed([size_text(size) for size in sizes], "; ")


def finding_text(cell: CellReport, culprit: Culprit) -> str:
    """What is wrong with a culprit, what that costs, and at which sizes."""
    tried = [size for size in cell.sizes if size.verdict != "not_run"]
    where = ""
    if culprit.sizes and len(culprit.sizes) == len(tried) > 1:
        where = " It fails at every size that was tried."
    elif culprit.sizes:
        where = f" It fails at {sizes_text(culprit.sizes)}."
    effect = "" if culprit.is_cut_out else f" {_effect_text(culprit)}"
    if culprit.cause == "backend" and culprit.blames_a_kernel and not culprit.is_cut_out:
        effect += " It is wrong outside the model too." if culprit.fails_alone else _NOT_TRIED
    if cell.has_sequences and culprit.cause != "crash":
        has_methods = len({call.method for call in cell.calls}) > 1
        where += f" It is in the method {culprit.method}." * has_methods
        shows = "It is first wrong in" if culprit.is_hidden else "It first shows in the outputs of"
        where += f" {shows} call {culprit.first_call}."
    return f"{culprit.finding}{effect}{where}"


def size_verdicts_text(cell: CellReport) -> str:
    """As in 'pass at length=2, 4. gap at length=3.'"""
    by_verdict: dict[str, list[Size]] = {}
    for size in cell.sizes:
        by_verdict.setdefault(size.verdict, []).append(size.dims)
    return " ".join(f"{verdict} at {sizes_text(it)}." for verdict, it in by_verdict.items())


def place_text(row: PlanRow) -> str:
    return "cpu" if row.partition is None else f"delegate\N{NO-BREAK SPACE}{row.partition}"


def operator_place(row: GapRow) -> str:
    if row.partition is None:
        return "cpu"
    return f"{'delegate' if row.delegated else 'partly'} {row.partition}"


def reason_text(row: PlanRow) -> str:
    """Why a node is on the CPU."""
    return f"{row.reason} (rule {row.rule}, round {row.round})" if row.rule else row.reason or ""


def short_op(op: str) -> str:
    """'aten.conv2d.default' as 'conv2d'."""
    parts = op.split(".")
    name = parts[min(1, len(parts) - 1)]
    return "batch_norm" if "batch_norm" in name else name


def operator_name(row: GapRow) -> str:
    return f"write to {row.writes}" if row.writes else short_op(row.op)


def operator_heading(row: GapRow, which: str = "") -> str:
    return f"Handle {row.debug_handle}{which}: {row.op} in {row.module or '(root)'}"


def module_name(row: GapRow, with_method: bool) -> str:
    return f"{row.method}: {row.module}".removesuffix(": ") if with_method else row.module


def notes(cell: CellReport) -> Iterator[str]:
    """What a reader should know before trusting the verdict."""
    if cell.passes_unexpectedly:
        yield f"Expected to be a {cell.expected}, but it passes. Remove its 'expect'."
    if cell.inputs and cell.inputs.origin == "random":
        yield "The inputs were random. Give real ones with 'inputs' or --inputs."
    if cell.inputs and cell.inputs.calibrated_on_test_samples and cell.verdict in ("pass", "gap"):
        yield "The test samples were also used for calibration. Set some apart with 'calibration'."
    if cell.departure and not cell.cure:
        yield f"{cell.departure.summary} 'opgap show CELL --plan' says how to build the same."
    if cell.ran_on == "ir":
        lacking = "" if cell.files.program else " Without the vendor's SDK there is no .pte."
        yield f"The backend's IR ran on another interpreter, not on its hardware.{lacking}"
    for run in cell.free_runs:
        if run.problem and not cell.not_run_reason:
            yield f"Fed the device's own outputs, sample {run.sample} failed: {run.problem}"
        elif cell.verdict == "pass" and not (cell.generation or run.matches):
            yield (
                "Each call passes on the float model's inputs. Fed the device's own outputs, the"
                " loop gives another result."
            )
    yield from cell.warnings


def warnings_of(report: Report) -> dict[str, list[CellReport]]:
    """Each warning once, with the cells that have it."""
    cells: dict[str, list[CellReport]] = {}
    for cell in report.cells:
        for note in notes(cell):
            cells.setdefault(note, []).append(cell)
    return cells


def _counted(noun: str, items: list[str]) -> str:
    return f"{noun}{'s' * (len(items) > 1)} {listed(items, ', ')}"


def listed(items: list[str], separator: str = ", ", most: int = _MOST_LISTED) -> str:
    more = f" and {len(items) - most} more" if len(items) > most else ""
    return separator.join(items[:most]) + more
