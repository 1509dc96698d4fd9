"""A run and its cells as Markdown, for Prefect's artifacts and for a pull request."""

import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from opgap.artifacts.report import change_wording, cost_wording, cure_wording, details, wording
from opgap.artifacts.report.parts import Listing
from opgap.artifacts.report.schema import CellReport, Change, Report
from opgap.artifacts.tables.rows import GapRow

_WORST_OPERATORS = 10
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


def render_run(report: Report, link: str) -> str:
    parts = [
        f"## {text(report.sweep)}: {text(wording.count_text(report))}",
        f"Run {text(report.run)}. [Full report]({link})",
        _matrix(report.cells, with_costs=False),
        _LEGEND,
        text(change_wording.gate_text(report)),
    ]
    return "\n\n".join(filter(None, [*parts, *_news(report, None)]))


def write_summary(path: Path, report: Report, failing: Sequence[CellReport]) -> None:
    """What fails comes first, so that it is never what is cut."""
    models = [*dict.fromkeys(cell.model for cell in (*failing, *report.cells))]
    shown = [it for it in report.cells if it.model in models[:_MOST_IN_SUMMARY]]
    places = sorted({f"{it.ran_on} ({it.device})" for it in report.cells if it.ran_on})
    parts = [
        f"## opgap, {text(report.sweep)}: {_outcome(report, failing)}",
        text(change_wording.gate_text(report)),
        *_news(report, _MOST_IN_SUMMARY),
        "### Results",
        _matrix(shown, with_costs=True),
        _more(models, _MOST_IN_SUMMARY, "model"),
        text(f"Run {report.run}: {wording.count_text(report)}."),
        text(f"Ran on: {', '.join(places) or 'nothing'}.") + "\n",
    ]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n\n".join(filter(None, parts))[:_LONGEST_SUMMARY], encoding="utf-8")


def _outcome(report: Report, failing: Sequence[CellReport]) -> str:
    if failing:
        return f"✗ {len(failing)} of {len(report.cells)} cell(s) fail"
    if report.unjudged:
        return "✗ the gate could not judge every cell"
    if any(cell.is_unexpected or cell.verdict == "not_run" for cell in report.cells):
        return f"? {text(wording.count_text(report))}"
    return "? nothing to compare with" if report.fail_on and not report.changes else "✓ passes"


def _matrix(cells: Sequence[CellReport], with_costs: bool) -> str:
    def entry(cell: CellReport | None) -> str:
        costs = cost_wording.costs_text(cell) if cell and with_costs else ""
        return " · ".join(filter(None, [_verdict(cell), costs]))

    by_place = {(cell.model, cell.target): cell for cell in cells}
    targets = list(dict.fromkeys(cell.target for cell in cells))
    rows = (
        [model, *(entry(by_place.get((model, target))) for target in targets)]
        for model in dict.fromkeys(cell.model for cell in cells)
    )
    return _table(["model", *targets], rows)


def _news(report: Report, most: int | None) -> Iterator[str]:
    changes = [change for change in report.changes if change.is_news]
    changes.sort(key=lambda change: not change.trips(report.fail_on))
    if changes:
        yield "### Changes"
        yield "\n".join(_change(it, f"**{text(it.name)}** ") for it in changes[:most])
        yield from filter(None, [_more(changes, most, "change")])
    if bad := [cell for cell in report.cells if cell.verdict != "pass"]:
        bad.sort(key=lambda cell: not cell.is_unexpected)
        yield "### What is wrong"
        rows = ([cell.name, wording.first_culprit_text(cell)] for cell in bad[:most])
        yield _table(["cell", "first culprit"], rows)
        yield from filter(None, [_more(bad, most, "cell")])
    if warnings := [*wording.warnings_of(report).items()]:
        yield "### Warnings"
        yield "\n".join(
            f"- **{text(wording.listed([it.name for it in cells]))}** {text(note)}"
            for note, cells in warnings[:most]
        )
        yield from filter(None, [_more(warnings, most, "warning")])


def _more(items: Sequence[object], most: int | None, noun: str) -> str:
    return f"And {len(items) - most} more {noun}(s)." if most and len(items) > most else ""


def render_cell(report: Report, cell: CellReport, rows: Sequence[GapRow], link: str) -> str:
    parts = [
        f"## {text(cell.name)}: {text(_verdict(cell))}",
        f"Run {text(report.run)}, on {text(cell.device or 'nothing')}. [Full report]({link})",
        text(wording.problem_text(cell)),
        f"**Sizes:** {text(wording.size_verdicts_text(cell))}" if cell.sizes else "",
        f"**After each step:** {text(wording.steps_text(cell))}" if cell.steps else "",
        *(f"**{text(label)}:** {text(line)}" for label, line in details.lines(cell)),
        *map(_listing, details.listings(cell, in_full=False)),
        *(
            _change(change, "")
            for change in report.changes
            if change.name == cell.name and change.is_news
        ),
    ]
    if cure := cell.cure:
        parts += [f"### Fix: {text(cure_wording.headline(cell, cure))}"]
        parts += map(text, (*cure.changes, *cure.notes))
        if cure.changes:
            parts += [_table(["", "before", "after"], cure_wording.figures(cell, cure))]
            parts += [text(cure_wording.proof(cell, cure))]
        parts += [_listing(cure_wording.front(cell, cure))] * bool(cure.front)
    if cell.culprits:
        parts.append("### Culprits")
        parts += [
            f"{rank}. **{text(wording.culprit_text(culprit))}**, "
            f"{text(wording.cause_text(culprit))}\\\n"
            f"   {text(wording.short_source(culprit.source) or 'no source line')}\\\n"
            f"   {text(wording.finding_text(cell, culprit))}"
            for rank, culprit in enumerate(cell.culprits, 1)
        ]
        parts.append(f"**Next:** {text(cell.culprits[0].advice)}")
    if worst := sorted(
        (row for row in rows if row.status == "measured"), key=lambda row: row.own_sqnr_db
    ):
        headings = ["handle", "operator", "module", "local dB", "quantization dB", "accumulated dB"]
        parts += ["### Worst operators", _table(headings, map(_operator, worst[:_WORST_OPERATORS]))]
    parts += [f"**Warning:** {text(note)}" for note in wording.notes(cell)]
    return "\n\n".join(filter(None, parts))


def _verdict(cell: CellReport | None) -> str:
    return f"{_MARKS[wording.tone(cell)]} {wording.verdict_text(cell)}" if cell else ""


def _change(change: Change, prefix: str) -> str:
    headline, *rest = change_wording.change_lines(change)
    return "\n".join([f"- {prefix}{text(headline)}", *(f"  - {text(line)}" for line in rest)])


def _operator(row: GapRow) -> list[object]:
    return [
        row.debug_handle,
        wording.operator_name(row),
        row.module,
        *(wording.gap_text(row, gap) for gap in ("local", "quantization", "accumulated")),
    ]


def _listing(listing: Listing) -> str:
    return _table([heading.lstrip(">") for heading in listing.headings], listing.rows)


def _table(headings: Sequence[object], rows: Iterable[Sequence[object]]) -> str:
    lines = [" | ".join(map(text, row)) for row in (headings, *rows)]
    lines.insert(1, " | ".join(["---"] * len(headings)))
    return "\n".join(f"| {line} |" for line in lines)
