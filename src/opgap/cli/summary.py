"""A run's results: the models × targets table, and a few lines for each bad cell."""

import shlex
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from rich.console import Console

from opgap.artifacts.report import change_wording, cure_wording, sections, wording
from opgap.artifacts.report.blocks import Block, Section, Text
from opgap.artifacts.report.schema import CellReport, Report
from opgap.cli.terminal import print_blocks

_MOST_CULPRITS = _MOST_CELLS_NAMED = 3


def print_summary(console: Console, report: Report, store: str | None, costs: bool = False) -> None:
    matrix = sections.matrix(report.cells, costs)
    body: list[Block] = [
        matrix,
        *sections.environments(report),
        *_cells(report, store),
        *_news(report),
    ]
    for paragraph in (body, [*_notes(report)], [*_ending(report, store)]):
        console.line(bool(paragraph))
        print_blocks(console, paragraph)


def command_text(*words: str, store: str | None) -> str:
    return shlex.join(["opgap", *words, *(["--store", store] if store else [])])


def _cells(report: Report, store: str | None) -> Iterator[Section]:
    for cell in filter(_has_a_section, report.cells):
        section = sections.findings(cell, _MOST_CULPRITS)
        more = Text(command_text("show", report.run, cell.name, store=store), "verbatim", "More")
        yield replace(section, parts=[*section.parts, *[more] * bool(cell.files.gaps)])


def _has_a_section(cell: CellReport) -> bool:
    is_bad = cell.verdict in ("gap", "error") or cell.not_run_reason
    return bool(is_bad or cell.generation or cell.metrics)


def _news(report: Report) -> list[Block]:
    cures = [it for cell in report.cells for it in cure_wording.sections(cell)]
    # Models share a target, and so its lines. The last has them all.
    news: list[Block] = [it for at, it in enumerate(cures) if it not in cures[at + 1 :]]
    if report.is_fix:
        return news or [Text("There was no gap or error to fix.")]
    changes = [sections.change(it) for it in report.changes if it.is_news]
    return news + [Section("Changes", changes)] * bool(changes)


def _notes(report: Report) -> Iterator[Text]:
    """Each once, with the cells that have it."""
    cells: dict[Text, list[CellReport]] = defaultdict(list)
    for cell in report.cells:
        for line in () if _has_a_section(cell) else sections.figures(cell):
            cells[line].append(cell)
    cells |= {
        Text(it, "warning", "Warning"): own for it, own in wording.warnings_of(report).items()
    }
    return (replace(it, label=f"{it.label} ({_name_cells(cells[it], report)})") for it in cells)


def _name_cells(cells: list[CellReport], report: Report) -> str:
    names = [cell.name for cell in cells]
    for attribute in ("model", "target"):
        shared = dict.fromkeys(getattr(cell, attribute) for cell in cells)
        if sum(getattr(cell, attribute) in shared for cell in report.cells) == len(cells):
            names = min([*shared], names, key=len)
    return wording.listed(names, most=_MOST_CELLS_NAMED)


def _ending(report: Report, store: str | None) -> Iterator[Text]:
    def advice(purpose: str, command: str, *cell: str) -> Text:
        return Text(
            f"{purpose}: {command_text(command, report.run, *cell, store=store)}", "verbatim"
        )

    places = ", ".join(sorted({cell.ran_on for cell in report.cells if cell.ran_on})) or "nothing"
    yield Text(f"Run {report.run}: {wording.count_text(report)}. Ran on: {places}.", "strong")
    if report.changes and not (report.is_fix or any(it.is_news for it in report.changes)):
        yield Text(change_wording.no_changes_text(report))
    yield from sections.gate(report)
    if recorded := next((cell for cell in report.cells if cell.files.etdump), None):
        yield advice("For a cell's ETRecord and ETDump", "show", recorded.name)
    if report.html:
        yield Text(f"Report: {wording.short_source(report.html)}", "verbatim")
    if not report.is_fix and any(cell.culprits and cell.is_unexpected for cell in report.cells):
        yield advice("To search for programs that pass", "fix")
    # A cell that went through every stage would only come to the same end again.
    if any(
        cell.verdict in ("error", "not_run") and cell.verdict != cell.expected and not cell.outputs
        for cell in report.cells
    ):
        yield advice("To repeat only what failed", "rerun")
