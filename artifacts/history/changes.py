"""Compares cells: what got better or worse, and what else is different."""

import contextlib
import math
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass

from opgap.artifacts.formats import StoreError
from opgap.artifacts.history.operators import OperatorHistory
from opgap.artifacts.report.schema import CellReport, Change, ChangeKind
from opgap.artifacts.report.wording import decibels, leading_metric, metric_text, verdict_text
from opgap.artifacts.runs.reading import StoredRun
from opgap.configs.errors import NotFoundError
from opgap.configs.sweep import Margins

# Below this, a timing on a busy machine says nothing.
_LEAST_SLOWDOWN_MS = 1.0
_LONGEST_SETTING = 160


@dataclass(frozen=True)
class Side:
    run: StoredRun
    cell: CellReport


def compare_cells(before: Side, after: Side, margins: Margins) -> Change:
    """A change with no `kinds` means that nothing passed its margin."""
    old, new = before.cell, after.cell
    found = [*_accuracy(old, new, margins), *_cost(old, new, margins)]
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
        baseline_run=before.run.folder.id,
        baseline_target=old.target,
        kinds=kinds,
        details=tuple(detail for _, detail in found),
        operators=tuple(history.moved(old, new, kinds, margins.sqnr_db)) if history else (),
        differences=tuple(f"{what} ({how})" if how else what for what, how in differences.items()),
    )


def _accuracy(
    old: CellReport, new: CellReport, margins: Margins
) -> Iterator[tuple[ChangeKind, str]]:
    if "not_run" in (old.verdict, new.verdict):
        return
    texts = (verdict_text(cell).removesuffix(" (expected)") for cell in (old, new))
    moved = [*_moved_metrics(old, new, margins.metric)]
    shown = {it.name for it in map(leading_metric, (old, new)) if it}
    others = [text for name, _, text in moved if {name} != shown]
    detail = ", ".join([" -> ".join(texts), *others])
    if shown and None not in (old.sqnr_db, new.sqnr_db):
        detail += f", {decibels(old.sqnr_db)} -> {decibels(new.sqnr_db)} dB"
    if (old.verdict == "pass") != (new.verdict == "pass"):
        yield "fixed" if new.verdict == "pass" else "newly_failing", detail
    elif any(it[1] for it in moved) or _standing(new) < _standing(old) - margins.sqnr_db:
        yield "worse", detail
    elif moved or _standing(new) > _standing(old) + margins.sqnr_db:
        yield "better", detail


def _moved_metrics(
    old: CellReport, new: CellReport, margin: float
) -> Iterator[tuple[str, bool, str]]:
    """Each one's name, whether it got worse, and its figures."""
    earlier = {metric.name: metric.device for metric in old.metrics}
    for metric in new.metrics:
        then, now = earlier.get(metric.name), metric.device
        if then is not None and now is not None and abs(now - then) > margin * max(abs(then), 1):
            text = f"{metric.name} {metric_text(then)} -> {metric_text(now)}"
            yield metric.name, (now > then) == metric.lower_is_better, text


def _standing(cell: CellReport) -> float:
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
    if old.latency_ms and new.latency_ms:
        allowed = max(old.latency_ms * margins.latency_percent / 100, _LEAST_SLOWDOWN_MS)
        if new.latency_ms - old.latency_ms > allowed:
            yield "slower", f"{old.latency_ms:.1f} -> {new.latency_ms:.1f} ms"
    if old.program_bytes and (new.program_bytes or 0) > old.program_bytes * (
        1 + margins.size_percent / 100
    ):
        yield "larger", f"{old.program_bytes:,} -> {new.program_bytes:,} bytes"


def _differences(old: CellReport, new: CellReport) -> Iterator[tuple[str, str]]:
    settings = [
        {
            **cell.options,
            "limit": f"{cell.limit_db:g} dB",
            "device": cell.device,
            "driver": cell.driver,
            **(cell.fingerprint.versions if cell.fingerprint else {}),
        }
        for cell in (old, new)
    ]
    if old.fingerprint and new.fingerprint:
        for part in ("graph", "weights", "inputs"):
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
