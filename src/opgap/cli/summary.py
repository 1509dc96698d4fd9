"""A run's results: the models × targets table, and a few lines for each bad cell."""

import shlex
from collections import defaultdict

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from opgap.artifacts.report import change_wording, cost_wording, details, wording
from opgap.artifacts.report.schema import CellReport, Change, Culprit, Failure, Report
from opgap.cli.cures import print_cures
from opgap.cli.terminal import plain, print_indented, print_listing

_CULPRITS_IN_SUMMARY = 3
_MOST_CELLS_NAMED = 3
_ERROR_ADVICE = {
    "partition": "Try portable-fp32, to see whether this backend or precision is the cause.",
    "lower": "Try portable-fp32, to see whether this backend is the cause.",
    "execute": "Look in the log for the operator or input that the runtime refused.",
}


def print_summary(console: Console, report: Report, store: str | None, costs: bool = False) -> None:
    console.print()
    console.print(_matrix(report, costs))
    for cell in report.cells:
        if cell.verdict in ("gap", "error") or cell.not_run_reason or _has_more(cell):
            console.print()
            print_cell(console, cell, _CULPRITS_IN_SUMMARY)
            if cell.files.gaps:
                command = command_text("show", report.run, cell.name, store=store)
                console.print(plain("  More: ", "bold") + plain(command), soft_wrap=True)
    print_cures(console, report)
    # A cure's own table has its changes.
    changes = [change for change in report.changes if change.is_news and not report.is_fix]
    if changes:
        console.print()
        console.print(plain("Changes", "bold underline"))
        for change in changes:
            print_change(console, change)
    _print_notes(console, report)
    places = ", ".join(sorted({cell.ran_on for cell in report.cells if cell.ran_on})) or "nothing"
    console.print()
    console.print(
        plain(f"Run {report.run}: {wording.count_text(report)}. Ran on: {places}.", "bold")
    )
    if report.changes and not (changes or report.is_fix):
        console.print(plain(change_wording.no_changes_text(report.changes)))
    print_gate(console, report)
    _print_next_steps(console, report, store)


def print_gate(console: Console, report: Report) -> None:
    if said := change_wording.gate_text(report):
        console.print(plain(said, "bold red" if report.gate_failures else "bold"))


def _has_more(cell: CellReport) -> bool:
    """Even its pass has more to say than a figure."""
    return bool(cell.generation or cell.metrics)


def _print_next_steps(console: Console, report: Report, store: str | None) -> None:
    if recorded := next((cell for cell in report.cells if cell.files.etdump), None):
        command = command_text("show", report.run, recorded.name, store=store)
        console.print(plain(f"For a cell's ETRecord and ETDump: {command}"), soft_wrap=True)
    if report.html:
        console.print(plain(f"Report: {wording.short_source(report.html)}"), soft_wrap=True)
    if not report.is_fix and any(cell.culprits and cell.is_unexpected for cell in report.cells):
        fix = command_text("fix", report.run, store=store)
        console.print(plain(f"To search for programs that pass: {fix}"), soft_wrap=True)
    # A cell that went through every stage would only come to the same end again.
    if any(
        cell.verdict in ("error", "not_run") and cell.verdict != cell.expected and not cell.outputs
        for cell in report.cells
    ):
        rerun = command_text("rerun", report.run, store=store)
        console.print(plain(f"To repeat only what failed: {rerun}"), soft_wrap=True)


def command_text(*words: str, store: str | None) -> str:
    return shlex.join(["opgap", *words, *(["--store", store] if store else [])])


def print_change(console: Console, change: Change) -> None:
    headline, *rest = change_wording.change_lines(change)
    is_good = set(change.kinds) <= {"fixed", "better"}
    console.print(
        plain(f"{change.name}: ", "bold") + plain(headline, "green" if is_good else "red")
    )
    for line in rest:
        print_indented(console, plain(line), 2)


def print_cell(
    console: Console, cell: CellReport, most_culprits: int, in_full: bool = False
) -> None:
    """What is wrong, where, and what to do next."""
    headline = plain(f"{cell.name}: ", "bold") + _verdict(cell)
    if not cell.error and (problem := wording.problem_text(cell)):
        headline = (
            plain(f"{cell.name}: ", "bold")
            + plain(cell.verdict, _style(cell))
            + plain(f", {problem}")
        )
    console.print(headline)
    if cell.error:
        _print_error(console, cell, cell.error)
    _print_sizes(console, cell)
    if cell.steps:
        print_indented(console, plain("Steps: ", "bold") + plain(wording.steps_text(cell)), 2)
    _print_calls(console, cell, in_full)
    shown = cell.culprits[:most_culprits]
    for rank, culprit in enumerate(shown, 1):
        _print_culprit(console, rank, cell, culprit)
    if len(cell.culprits) > len(shown):
        print_indented(console, plain(f"and {len(cell.culprits) - len(shown)} more", "dim"), 2)
    for advice in dict.fromkeys(culprit.advice for culprit in shown):
        print_indented(console, plain("Next: ", "bold") + plain(advice), 2)


def _print_sizes(console: Console, cell: CellReport) -> None:
    if cell.sizes:
        print_indented(
            console, plain("Sizes: ", "bold") + plain(wording.size_verdicts_text(cell)), 2
        )


def _print_calls(console: Console, cell: CellReport, in_full: bool) -> None:
    for label, text in details.lines(cell):
        print_indented(console, plain(f"{label}: ", "bold") + plain(text), 2)
    listings = [*details.listings(cell, in_full)]
    for _, headings, rows in listings:
        print_listing(console, headings, rows)
    if listings:
        console.print()


def _print_culprit(console: Console, rank: int, cell: CellReport, culprit: Culprit) -> None:
    name = plain(f"{rank}. ") + plain(wording.culprit_text(culprit), "bold")
    print_indented(console, name + plain(f", {wording.cause_text(culprit)}"), 2)
    if culprit.source:
        console.print(plain(f"     {wording.short_source(culprit.source)}", "cyan"), soft_wrap=True)
    print_indented(console, plain(wording.finding_text(cell, culprit)), 5)


def _print_error(console: Console, cell: CellReport, error: Failure) -> None:
    for line in filter(None, [wording.whose_text(error), *error.message.splitlines()]):
        console.print(plain(f"  {line}"), soft_wrap=True)
    advice = _ERROR_ADVICE.get(error.stage) if error.whose in ("backend", None) else None
    if advice and not cell.culprits and cell.target not in advice:
        print_indented(console, plain("Next: ", "bold") + plain(advice), 2)
    if error.log:
        console.print(
            plain("  Log: ", "bold") + plain(wording.short_source(error.log)), soft_wrap=True
        )


def _print_notes(console: Console, report: Report) -> None:
    cells_by_note: dict[tuple[str, str], list[CellReport]] = defaultdict(list)
    for cell in report.cells:
        if cell.sizes and cell.verdict == "pass":
            cells_by_note["Sizes", wording.size_verdicts_text(cell)].append(cell)
        if cell.steps and cell.verdict == "pass":
            cells_by_note["Steps", wording.steps_text(cell)].append(cell)
        for line in details.lines(cell) if cell.verdict == "pass" and not _has_more(cell) else ():
            cells_by_note[line].append(cell)
    cells_by_note.update((("Warning", it), own) for it, own in wording.warnings_of(report).items())
    if cells_by_note:
        console.print()
    for (kind, note), cells in cells_by_note.items():
        style = "yellow" if kind == "Warning" else "bold"
        console.print(plain(f"{kind} ({_name_cells(cells, report)}): ", style) + plain(note))


def _name_cells(cells: list[CellReport], report: Report) -> str:
    names = [cell.name for cell in cells]
    for attribute in ("model", "target"):
        shared = dict.fromkeys(getattr(cell, attribute) for cell in cells)
        if sum(getattr(cell, attribute) in shared for cell in report.cells) == len(cells):
            names = min([*shared], names, key=len)
    more = f" and {len(names) - _MOST_CELLS_NAMED} more" if len(names) > _MOST_CELLS_NAMED else ""
    return ", ".join(names[:_MOST_CELLS_NAMED]) + more


def _matrix(report: Report, with_costs: bool) -> Table:
    cells = {(cell.model, cell.target): cell for cell in report.cells}
    targets = dict.fromkeys(cell.target for cell in report.cells)
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for heading in ("model", *targets):
        table.add_column(plain(heading), overflow="fold")
    for model in dict.fromkeys(cell.model for cell in report.cells):
        row = [cells.get((model, target)) for target in targets]
        table.add_row(plain(model), *map(_verdict, row))
        if with_costs:
            costs = (cost_wording.costs_text(it, "\n") if it else "" for it in row)
            table.add_row("", *(plain(it, "dim") for it in costs), end_section=True)
    return table


def _verdict(cell: CellReport | None) -> Text:
    return plain(wording.verdict_text(cell), _style(cell)) if cell else plain("")


def _style(cell: CellReport) -> str:
    return {"good": "green", "bad": "bold red"}.get(wording.tone(cell), "yellow")
