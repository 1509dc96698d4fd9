"""What a gate could not judge. It fails for that as it does for a change."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from opgap.artifacts.report.schema import CellReport, Change, Report, Unjudged
from opgap.configs.gates import Gate

_FIGURES: dict[Gate, str] = {
    "slower": "latency",
    "larger": "program size",
    "less-delegated": "plan of what is delegated",
}


def lost_cells(report: Report, expected: Iterable[tuple[str, CellReport]]) -> Iterator[Unjudged]:
    """Those that have a result in a baseline run, and none now."""
    now = {cell.name: cell for cell in report.cells}
    for run, then in expected:
        if (cell := now.get(then.name)) is None:
            yield _unjudged(then, "the baseline has it, and this run does not", run)
        elif cell.verdict == "not_run":
            yield _unjudged(cell, "the baseline has a result for it, and now it is not_run", run)


def without_baseline(cells: Iterable[CellReport]) -> Iterator[Unjudged]:
    judged = (cell for cell in cells if cell.verdict != "not_run")
    return (_unjudged(cell, "there is no baseline to compare with") for cell in judged)


def lacking_figures(
    report: Report,
    changes: Sequence[Change],
    baselines: Mapping[str, CellReport],
    gates: Collection[Gate],
) -> Iterator[Unjudged]:
    """A cell that never has a figure, as an emulator has no latency, counts only if all lack it."""
    cells = {it.name: it for it in report.cells if it.verdict in ("pass", "gap")}
    pairs = [
        (it, baselines[it.name], cells[it.name])
        for it in changes
        if it.name in cells and not baselines[it.name].error
    ]
    for gate in (it for it in gates if it in _FIGURES):
        has_any = any(_has_figure(gate, side) for _, *sides in pairs for side in sides)
        for change, then, now in pairs:
            if not has_any:
                yield _unjudged(now, f"'{gate}' needs a {_FIGURES[gate]}, which no cell has")
            elif _has_figure(gate, then) != _has_figure(gate, now):
                yield _unjudged(now, f"only one side has a {_FIGURES[gate]}, which '{gate}' needs")
            elif gate == "slower" and change.why_not_timed:
                yield _unjudged(
                    now, f"'slower' cannot compare latencies, since {change.why_not_timed}"
                )


def _has_figure(gate: Gate, cell: CellReport) -> bool:
    figures = {"slower": cell.latency_ms, "larger": cell.program_bytes}
    return figures.get(gate, cell.files.gaps and cell.files.plan) is not None


def _unjudged(cell: CellReport, reason: str, run: str | None = None) -> Unjudged:
    return Unjudged(model=cell.model, target=cell.target, reason=reason, baseline_run=run)
