"""The little of each run that a year's history needs, stored beside its report."""

import contextlib
import textwrap
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from pydantic import ValidationError

from opgap.artifacts.formats import FORMAT, Record, StoreError
from opgap.artifacts.report import change_wording, wording
from opgap.artifacts.report.blocks import Tone
from opgap.artifacts.report.parts import Verdict
from opgap.artifacts.report.schema import CellReport, Change, Report
from opgap.artifacts.runs.folder import Header, RunFolder
from opgap.artifacts.store.local import Store
from opgap.configs.errors import NotFoundError

_FILE = "summary.json"
_LONGEST_TEXT = 300
_READERS = 8


class CellSummary(NamedTuple):
    name: str
    source: str
    """Only without a sweep file, where two unrelated models may have one name."""
    verdict: Verdict
    tone: Tone
    text: str
    problem: str
    handle: int | None
    """Of its first culprit."""
    changed: str
    """What differs from its baseline, if its result does."""
    executorch: str | None
    is_reached: bool
    """False if the run was stopped first."""

    @property
    def fails(self) -> bool:
        return self.verdict in ("gap", "error")


class RunSummary(Record):
    format: int = FORMAT
    run: str
    night: str
    sweep: str
    is_fix: bool
    is_adhoc: bool
    is_partial: bool
    has_pinned_baseline: bool
    is_finished: bool
    counts: str
    cells: tuple[CellSummary, ...]


_SETTLED: dict[tuple[str, str], RunSummary] = {}


def read_summaries(store: Store) -> tuple[list[RunSummary], list[str]]:
    """Of the runs that are over, the oldest first. Then the ids of those that cannot be read."""

    def read(run: RunFolder) -> RunSummary | str | None:
        try:
            return _SETTLED.get((store.location, run.id)) or _summary_of(run)
        except StoreError:
            return run.id
        except NotFoundError:
            return None

    # A bucket answers slowly.
    with ThreadPoolExecutor(_READERS) as threads:
        found = [*threads.map(read, RunFolder.all(store))]
    unreadable = [it for it in found if isinstance(it, str)]
    return [it for it in found if isinstance(it, RunSummary)], unreadable


def _summary_of(run: RunFolder) -> RunSummary | None:
    """It is only a copy, so whatever is wrong with it, it is made again."""
    place, summary = f"{run.folder}/{_FILE}", None
    with contextlib.suppress(ValidationError):
        summary = RunSummary.model_validate_json(run.store.read(place) or b"")
    if summary is None or (summary.run, summary.format) != (run.id, FORMAT):
        if not (report := run.stored_report() or (run.is_live() is False and run.report())):
            return None
        summary = _summarize(run.id, report, run.header())
        # One that only seems dead may yet finish.
        if not (summary.is_finished or run.has_ended()):
            return summary
        with contextlib.suppress(OSError, StoreError):
            run.store.write(place, summary.model_dump_json().encode())
    _SETTLED[run.store.location, run.id] = summary
    return summary


def _summarize(run: str, report: Report, header: Header) -> RunSummary:
    request, is_adhoc = header.request, header.request.file is None
    changes = {it.name: it for it in report.changes}
    return RunSummary(
        run=run,
        night=report.first_run or run,
        sweep=report.sweep,
        is_fix=report.is_fix,
        is_adhoc=is_adhoc,
        is_partial=not is_adhoc and bool(request.models or request.targets),
        has_pinned_baseline=bool(header.sweep.baseline),
        is_finished=report.finished is not None,
        counts=wording.count_text(report),
        cells=tuple(_of_cell(it, changes.get(it.name), is_adhoc) for it in report.cells),
    )


def _of_cell(cell: CellReport, change: Change | None, is_adhoc: bool) -> CellSummary:
    problem = "" if cell.verdict == "pass" else wording.first_culprit_text(cell)
    changed = change_wording.differences_text(change) if change and change.kinds else ""
    handles = cell.culprits[0].handles if cell.culprits else ()
    return CellSummary(
        name=cell.name,
        source=cell.source * is_adhoc,
        verdict=cell.verdict,
        tone=wording.tone(cell),
        text=wording.verdict_text(cell),
        problem=textwrap.shorten(problem, _LONGEST_TEXT, placeholder=" ..."),
        handle=handles[-1] if handles else None,
        changed=textwrap.shorten(changed, _LONGEST_TEXT, placeholder=" ..."),
        executorch=cell.environment.executorch,
        is_reached=cell.verdict != "not_run" or bool(cell.not_run_reason),
    )
