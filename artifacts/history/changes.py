"""Compares cells: what got better or worse, and what else is different."""

import contextlib
import math
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from opgap.artifacts.formats import StoreError
from opgap.artifacts.history.operators import OperatorHistory
from opgap.artifacts.history.saved import Results
from opgap.artifacts.migrations import are_inputs_comparable
from opgap.artifacts.report.environments import Step
from opgap.artifacts.report.schema import CellReport, Change, ChangeKind
from opgap.artifacts.report.wording import decibels, leading_metric, metric_text, verdict_text
from opgap.configs.errors import NotFoundError
from opgap.configs.gates import Margins

# Below this, other programs on the machine may be the cause.
_LEAST_SLOWDOWN_MS = 1.0
_LONGEST_SETTING = 160
# Above this there is only float32's rounding, which each release does in its own order.
_ROUNDING_DB = 110.0


@dataclass(frozen=True)
class Side:
    run: Results
    cell: CellReport


def compare_cells(before: Side, after: Side, margins: Margins) -> Change:
    """A change with no `kinds` means that nothing passed its margin."""
    old, new = before.cell, after.cell
    moved = [*_moved_metrics(old, new, margins.metric)]
    figures = _figures(old, new, moved)
    found = [*((it, figures) for it in _accuracy(old, new, moved, margins))]
    found += _cost(old, new, margins)
    kinds = tuple(kind for kind, _ in found)
    differences = dict(_differences(old, new))
    history = None
    if kinds or "graph" in differences:
        with contextlib.suppress(NotFoundError, StoreError):
            history = OperatorHistory(
                before.run.operator_rows(old.name), after.run.operator_rows(new.name)
            )
    if history and "graph" in differences:
        differences["graph"] = history.edits()
    return Change(
        model=new.model,
        target=new.target,
        baseline_run=before.run.report.run,
        baseline_target=old.target,
        kinds=kinds,
        details=tuple(detail for _, detail in found),
        operators=tuple(history.moved(old, new, kinds, margins.sqnr_db)) if history else (),
        differences=tuple(f"{what} ({how})" if how else what for what, how in differences.items()),
        figures=figures,
        made_by=_made_by(before, after) or _made_by(after, before),
        why_not_timed=_why_not_timed(old, new),
        renamed=tuple(history.renamed()) if history else (),
    )


class _MovedMetric(NamedTuple):
    name: str
    is_worse: bool
    figures: str


def _made_by(passing: Side, failing: Side) -> Step | None:
    runs = [side.run.report.run for side in (passing, failing)]
    wanted = passing.cell.target, None if runs[0] == runs[1] else runs[0]
    return next(
        (it.made_by for it in failing.cell.passes_elsewhere if (it.target, it.run) == wanted), None
    )


def _figures(old: CellReport, new: CellReport, moved: Sequence[_MovedMetric]) -> str:
    texts = (verdict_text(cell).removesuffix(" (expected)") for cell in (old, new))
    shown = {it.name for it in map(leading_metric, (old, new)) if it}
    detail = ", ".join([" -> ".join(texts), *(it.figures for it in moved if {it.name} != shown)])
    if shown and None not in (old.sqnr_db, new.sqnr_db):
        detail += f", {decibels(old.sqnr_db)} -> {decibels(new.sqnr_db)} dB"
    if (parts := _worst_parts(old, new)) and "in a part" not in detail:
        detail += f", in its worst part {' -> '.join(map(decibels, parts))} dB"
    return detail


def _worst_parts(old: CellReport, new: CellReport) -> tuple[float, float] | None:
    """Where one is worse than its output. An older opgap's results have no parts to compare."""
    then, now = (it.lowest_db if any(at.checks for at in it.outputs) else None for it in (old, new))
    is_whole = (then, now) == (old.sqnr_db, new.sqnr_db)
    return None if then is None or now is None or is_whole else (then, now)


def _accuracy(
    old: CellReport, new: CellReport, moved: Sequence[_MovedMetric], margins: Margins
) -> Iterator[ChangeKind]:
    if "not_run" in (old.verdict, new.verdict):
        return
    levels = [(_level_db(old), _level_db(new)), *filter(None, [_worst_parts(old, new)])]
    if old.environment.executorch != new.environment.executorch:
        levels = [it for it in levels if min(it) < _ROUNDING_DB]
    if (old.verdict == "pass") != (new.verdict == "pass"):
        yield "fixed" if new.verdict == "pass" else "newly_failing"
    elif any(it.is_worse for it in moved) or any(
        now < then - margins.sqnr_db for then, now in levels
    ):
        yield "worse"
    elif moved or any(now > then + margins.sqnr_db for then, now in levels):
        yield "better"


def _moved_metrics(old: CellReport, new: CellReport, margin: float) -> Iterator[_MovedMetric]:
    earlier = {metric.name: metric.device for metric in old.metrics}
    for metric in new.metrics:
        then, now = earlier.get(metric.name), metric.device
        if then is not None and now is not None and abs(now - then) > margin * max(abs(then), 1):
            text = f"{metric.name} {metric_text(then)} -> {metric_text(now)}"
            yield _MovedMetric(metric.name, (now > then) == metric.lower_is_better, text)


def _level_db(cell: CellReport) -> float:
    """An error is worse than NaNs, and those are worse than any SQNR."""
    if cell.generation:
        return cell.generation.level_db
    return -math.inf if cell.error else -1000.0 if cell.sqnr_db is None else cell.sqnr_db


def _cost(old: CellReport, new: CellReport, margins: Margins) -> Iterator[tuple[ChangeKind, str]]:
    if all(it.files.gaps and it.files.plan for it in (old, new)):
        then, now = old.operators, new.operators
        has_more_on_cpu = now.total - now.delegated > then.total - then.delegated
        if has_more_on_cpu and now.delegated * then.total < then.delegated * now.total:
            yield (
                "less_delegated",
                f"{then.delegated} of {then.total} -> {now.delegated} of {now.total} operators",
            )
    is_comparable = not (_why_not_timed(old, new) or _is_unchanged(old, new))
    if old.latency_ms and new.latency_ms and is_comparable:
        # Other programs on the machine only ever add time, so the fastest call has to agree.
        pairs = [(old.latency_ms, new.latency_ms)]
        if old.timing and new.timing:
            pairs.append((old.timing.fastest_ms, new.timing.fastest_ms))
        share = margins.latency_percent / 100
        if all(now - then > max(then * share, _LEAST_SLOWDOWN_MS) for then, now in pairs):
            yield "slower", f"{old.latency_ms:.1f} -> {new.latency_ms:.1f} ms"
    growth = 1 + margins.size_percent / 100
    if old.program_bytes and (new.program_bytes or 0) > old.program_bytes * growth:
        yield "larger", f"{old.program_bytes:,} -> {new.program_bytes:,} bytes"


def _why_not_timed(old: CellReport, new: CellReport) -> str | None:
    then, now = old.timing, new.timing
    if (old.latency_ms is None) != (new.latency_ms is None):
        return "only one side has a latency"
    if (then is None) != (now is None):
        return "one side was timed by an older opgap"
    is_one_target = old.target == new.target
    if then and now and is_one_target and (then.device, then.threads) != (now.device, now.threads):
        return "the baseline was timed on another processor, or with other threads"
    return None


def _is_unchanged(old: CellReport, new: CellReport) -> bool:
    """One program on one runtime. Some lowerings differ in a few bytes each time."""
    made_alike = old.fingerprint is not None and all(
        getattr(old, it) == getattr(new, it) for it in ("fingerprint", "options", "program_bytes")
    )
    if not (old.timing and new.timing):
        return made_alike
    runtimes = {
        (
            it.runtime_environment.executorch
            if it.runtime_environment
            else it.fingerprint and it.fingerprint.versions.get("executorch"),
            timing.device,
        )
        for it, timing in ((old, old.timing), (new, new.timing))
    }
    has_same_bytes = old.timing.program == new.timing.program
    return (has_same_bytes or (made_alike and bool(new.program_bytes))) and len(runtimes) == 1


def _differences(old: CellReport, new: CellReport) -> Iterator[tuple[str, str]]:
    settings = [
        {
            **cell.options,
            "limit": f"{cell.limit_db:g} dB",
            "device": cell.device,
            "driver": cell.driver,
            **(cell.fingerprint.versions if cell.fingerprint else {}),
            **{name: it for name, it in cell.environment.versions.items() if it},
            "the runtime's executorch": cell.runtime_environment
            and cell.runtime_environment.executorch,
        }
        for cell in (old, new)
    ]
    if old.fingerprint and new.fingerprint:
        has_inputs = are_inputs_comparable(old.fingerprint.inputs, new.fingerprint.inputs)
        for part in ("graph", "weights", *["inputs"] * has_inputs):
            if getattr(old.fingerprint, part) != getattr(new.fingerprint, part):
                yield part, ""
    for name, then in settings[0].items():
        now = settings[1].get(name)
        if None not in (then, now) and then != now:
            texts = (
                textwrap.shorten(str(it), _LONGEST_SETTING, placeholder=" ...")
                for it in (then, now)
            )
            yield name, " -> ".join(texts)
