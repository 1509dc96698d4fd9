"""How a cell is put into words, the same in every place that shows one."""

from collections import Counter
from collections.abc import Iterator

from opgap.artifacts.report import CellReport, Culprit, Report

_MOST_LISTED = 6


def decibels(value: float | None) -> str:
    return "-" if value is None else "exact" if value >= 200 else f"{value:.1f}"


def verdict_text(cell: CellReport) -> str:
    """As in 'gap 16.0 dB (expected)'."""
    detail = ""
    if cell.error:
        detail = f" at {cell.error.stage}"
    elif cell.sqnr_db is not None:
        detail = " exact" if cell.sqnr_db >= 200 else f" {cell.sqnr_db:.1f} dB"
    expected = " (expected)" if cell.verdict == cell.expected != "pass" else ""
    return f"{cell.verdict}{detail}{expected}"


def count_text(report: Report) -> str:
    counts = Counter(
        f"expected {cell.verdict}" if cell.verdict == cell.expected != "pass" else cell.verdict
        for cell in report.cells
    )
    return ", ".join(f"{count} {verdict}" for verdict, count in counts.items())


def problem_text(cell: CellReport) -> str:
    """Why the cell is no pass."""
    if cell.error:
        return cell.error.message
    failing = [output for output in cell.outputs if output.problem]
    if len(cell.outputs) == 1 and failing:
        return str(failing[0].problem)
    return _listed([f"output {output.name}: {output.problem}" for output in failing], "; ")


def culprit_text(culprit: Culprit) -> str:
    """As in 'conv2d + relu in modules 2, 3 (handles 3, 4)'."""
    operators = _listed([short_op(op) for op in culprit.ops], " + ")
    modules = [module or "(root)" for module in culprit.modules]
    handles = [str(handle) for handle in culprit.handles]
    return f"{operators} in {_counted('module', modules)} ({_counted('handle', handles)})"


def effect_text(culprit: Culprit) -> str:
    if culprit.effect_sqnr_db is None:
        return "Alone, it breaks the outputs."
    return f"Alone, it leaves the outputs at {culprit.effect_sqnr_db:.1f} dB."


def short_op(op: str) -> str:
    """'aten.conv2d.default' as 'conv2d'."""
    parts = op.split(".")
    name = parts[min(1, len(parts) - 1)]
    return "batch_norm" if "batch_norm" in name else name


def notes(cell: CellReport) -> Iterator[str]:
    """What a reader should know before trusting the verdict."""
    if cell.passes_unexpectedly:
        yield f"Expected to be a {cell.expected}, but it passes. Remove its 'expect'."
    if cell.inputs and cell.inputs.origin == "random":
        yield "The inputs were random. Give real ones with 'inputs' or --inputs."
    if cell.inputs and cell.inputs.calibrated_on_test_samples and cell.verdict in ("pass", "gap"):
        yield "The test samples were also used for calibration. Set some apart with 'calibration'."
    yield from cell.warnings


def _counted(noun: str, items: list[str]) -> str:
    return f"{noun}{'s' * (len(items) > 1)} {_listed(items, ', ')}"


def _listed(items: list[str], separator: str) -> str:
    more = f" and {len(items) - _MOST_LISTED} more" if len(items) > _MOST_LISTED else ""
    return separator.join(items[:_MOST_LISTED]) + more
