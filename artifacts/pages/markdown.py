"""A run and its cells as Markdown, for Prefect's artifacts and for a pull request."""

import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from opgap.artifacts.history import wording as history
from opgap.artifacts.history.nights import CellHistory
from opgap.artifacts.report import sections, wording
from opgap.artifacts.report.blocks import Block, Bullet, Listing, Section, Text, the_rest
from opgap.artifacts.report.groups import Groups
from opgap.artifacts.report.schema import CellReport, Report
from opgap.artifacts.tables.rows import GapRow

_WORST_OPERATORS, _NIGHTS_LISTED = 10, 7
# A pull request's comment has room for 65,536 characters.
_MOST_IN_SUMMARY, _LONGEST_SUMMARY = 20, 60_000
_MARKS = {"good": "✓", "known": "•", "bad": "✗", "idle": "?"}
_LEGEND = (
    "✓ passes · ✗ an unexpected gap or error · • an expected one · ? did not run. dB is the"
    " outputs' SQNR against PyTorch, and higher is better. NaN/Inf: they have one that PyTorch's"
    " lack."
)
# What acts anywhere; an underscore, except inside a word; and what starts a list or a rule.
_ACTIVE = re.compile(r"[\\`*\[\]<>|&~#$!]|(?<![^\W_])_|_(?![^\W_])|^[-+=](?!\d)|(?<=\d)[.)](?= |$)")


def text(value: object) -> str:
    """Users' text, with every character that Markdown or HTML could act on escaped."""
    return _ACTIVE.sub(r"\\\g<0>", " ".join(str(value).split()))


def render_run(report: Report) -> str:
    parts: list[Block] = [
        sections.matrix(report.cells, False),
        *sections.environments(report),
        Text(_LEGEND),
        *sections.gate(report),
    ]
    run = Section(report.sweep, [*parts, *_news(report, None)], Text(wording.count_text(report)))
    return render([run])


def render_cell(
    report: Report, cell: CellReport, rows: Sequence[GapRow], nights: CellHistory | None
) -> str:
    blocks = sections.whole_cell(cell, in_full=False)
    if (change := report.change_of(cell)) and change.is_news:
        blocks.append(Section("Changes", [sections.change(change)]))
    if nights:
        blocks.append(Section("History", history.of_cell(nights, _NIGHTS_LISTED)))
    worst = sorted((it for it in rows if it.status == "measured"), key=lambda it: it.own_sqnr_db)
    headings = "handle", "operator", "module", "local dB", "quantization dB", "accumulated dB"
    groups = Groups(rows)
    table = Listing("Worst operators", headings, [_operator(it, groups) for it in worst])
    table = table.first(_WORST_OPERATORS)
    return render([*blocks, *[table] * bool(worst)])


def links(report: Report, page: str, nights: str) -> str:
    return f"\n\nRun {text(report.run)}. [Full report]({page}) · [The last nights]({nights})"


def write_summary(path: Path, report: Report, failing: Sequence[CellReport]) -> None:
    """What fails comes first, so that it is never what is cut."""
    models = [*dict.fromkeys(cell.model for cell in (*failing, *report.cells))]
    shown = [it for it in report.cells if it.model in models[:_MOST_IN_SUMMARY]]
    places = sorted({f"{it.ran_on} ({it.device})" for it in report.cells if it.ran_on})
    results: list[Block] = [
        sections.matrix(shown, with_costs=True),
        *sections.environments(report),
        *the_rest(models, _MOST_IN_SUMMARY, " model(s)"),
        Text(f"Run {report.run}: {wording.count_text(report)}."),
        Text(f"Ran on: {', '.join(places) or 'nothing'}."),
    ]
    parts: list[Block] = [
        *sections.gate(report),
        *_news(report, _MOST_IN_SUMMARY),
        Section("Results", results),
    ]
    summary = render([Section(f"opgap, {report.sweep}", parts, Text(_outcome(report, failing)))])
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"{summary}\n"[:_LONGEST_SUMMARY], encoding="utf-8")


def _outcome(report: Report, failing: Sequence[CellReport]) -> str:
    if failing:
        return f"✗ {len(failing)} of {len(report.cells)} cell(s) fail"
    if report.unjudged:
        return "✗ the gate could not judge every cell"
    if any(cell.is_unexpected or cell.verdict == "not_run" for cell in report.cells):
        return f"? {wording.count_text(report)}"
    return "? nothing to compare with" if report.fail_on and not report.changes else "✓ passes"


def _news(report: Report, most: int | None) -> Iterator[Section]:
    changes = [change for change in report.changes if change.is_news]
    if changes := sorted(changes, key=lambda it: not it.trips(report.fail_on)):
        items = map(sections.change, changes[:most])
        yield Section("Changes", [*items, *the_rest(changes, most, " change(s)")])
    bad = [cell for cell in report.cells if cell.verdict != "pass"]
    if bad := sorted(bad, key=lambda cell: not cell.is_unexpected):
        rows = [[cell.name, wording.first_culprit_text(cell)] for cell in bad[:most]]
        table = Listing("", ["cell", "first culprit"], rows)
        yield Section("What is wrong", [table, *the_rest(bad, most, " cell(s)")])
    if notes := [
        Bullet(wording.listed([it.name for it in cells]), Text(f" {note}"), ())
        for note, cells in wording.warnings_of(report).items()
    ]:
        yield Section("Warnings", [*notes[:most], *the_rest(notes, most, " warning(s)")])


def _operator(row: GapRow, groups: Groups) -> list[str]:
    gaps = (wording.gap_text(row, gap) for gap in ("local", "quantization", "accumulated"))
    return [str(row.debug_handle), groups.name(row), groups.module(row), *gaps]


def render(blocks: Iterable[Block], level: int = 2) -> str:
    return "\n\n".join(_block(it, level) for it in blocks)


def _block(block: Block, level: int) -> str:
    match block:
        case Text(lines, "code" | "verbatim", ""):
            return fenced(lines)
        case Text():
            return _line(block)
        case Listing(heading=title, rows=rows):
            names = [*map(text, block.names)]
            table = [names, ["---"] * len(names), *([*map(_marked, row)] for row in rows)]
            return f"**{text(title)}**\n\n" * bool(title) + "\n".join(
                f"| {' | '.join(it)} |" for it in table
            )
        case Bullet(title, rest, parts, rank):
            first = (
                f"{f'{rank}.' if rank else '-'} **{text(title)}**{' ' * rest.text.startswith(' ')}"
            )
            return "\n    - ".join([first + text(rest.text), *map(_line, parts)])
        case Section(title, inner, status, reason):
            heading = f"{'#' * level} {text(title)}{f': {_marked(status)}' if status else ''}"
            return "\n\n".join(filter(None, [heading, text(reason), render(inner, level + 1)]))


def fenced(lines: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", lines))])
    return f"{fence}text\n{lines}\n{fence}"


def _line(line: Text) -> str:
    return f"**{text(line.label)}:** " * bool(line.label) + text(line.text)


def _marked(entry: str | Text) -> str:
    said = entry if isinstance(entry, Text) else Text(entry)
    return text(f"{_MARKS.get(said.tone, '')} {' · '.join(said.text.splitlines())}")
