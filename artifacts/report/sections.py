"""A cell and a run, told once for every place that shows them."""

from collections.abc import Iterator, Sequence

from opgap.artifacts.report import (
    call_wording,
    change_wording,
    core_wording,
    cost_wording,
    cure_wording,
    metric_wording,
    wording,
)
from opgap.artifacts.report.blocks import Block, Bullet, Listing, Section, Text, the_rest
from opgap.artifacts.report.schema import CellReport, Change, Culprit, Failure, Report
from opgap.configs.environments import DEFAULT_ENVIRONMENT

_ERROR_ADVICE = {
    "partition": "Try portable-fp32, to see whether this backend or precision is the cause.",
    "lower": "Try portable-fp32, to see whether this backend is the cause.",
    "execute": "Look in the log for the operator or input that the runtime refused.",
}


def whole_cell(cell: CellReport, in_full: bool) -> list[Block]:
    facts = [Text(wording.facts_text(cell), "quiet")] * bool(cell.files.gaps)
    warnings = (Text(it, "warning", "Warning") for it in wording.notes(cell))
    return [findings(cell, None, in_full), *cure_wording.sections(cell), *facts, *warnings]


def findings(cell: CellReport, most_culprits: int | None, in_full: bool = False) -> Section:
    """What is wrong, where, and what to do next."""
    shown = cell.culprits[:most_culprits]
    parts: list[Block] = [
        *(_error(cell, cell.error) if cell.error else ()),
        *figures(cell),
        *metric_wording.listings(cell, in_full),
        *call_wording.listings(cell, in_full),
        *(_culprit(cell, it, rank) for rank, it in enumerate(shown, 1)),
        *the_rest(cell.culprits, most_culprits),
        *(Text(it, label="Next") for it in dict.fromkeys(it.advice for it in shown)),
        *(Text(str(it), label="Elsewhere") for it in cell.passes_elsewhere[:1] if not shown),
    ]
    reason = "" if cell.error else wording.problem_text(cell)
    return Section(cell.name, parts, verdict(cell), reason)


def figures(cell: CellReport) -> list[Text]:
    """What even a pass has to say besides its verdict."""
    lines = [("Sizes", wording.size_verdicts_text(cell))] if cell.sizes else []
    lines += [("Steps", wording.steps_text(cell))] if cell.steps else []
    lines += [("On Arm", core_wording.on_arm_text(cell.on_arm))] if cell.on_arm else []
    lines += (*metric_wording.lines(cell), *call_wording.lines(cell))
    return [Text(text, label=label) for label, text in lines]


def verdict(cell: CellReport) -> Text:
    return Text(wording.verdict_text(cell), wording.tone(cell))


def _error(cell: CellReport, error: Failure) -> Iterator[Text]:
    yield Text(f"{wording.whose_text(error)}\n{error.message}".strip(), "verbatim")
    advice = _ERROR_ADVICE.get(error.stage) if error.whose in ("backend", None) else None
    if advice and not cell.culprits and cell.target not in advice:
        yield Text(advice, label="Next")
    if error.log:
        yield Text(wording.short_source(error.log), "verbatim", "Log")


def _culprit(cell: CellReport, culprit: Culprit, rank: int) -> Bullet:
    source = [Text(wording.short_source(culprit.source), "code")] * bool(culprit.source)
    lines = [*source, Text(wording.finding_text(cell, culprit))]
    return Bullet(
        wording.culprit_text(culprit), Text(f", {wording.cause_text(culprit)}"), lines, rank
    )


def matrix(cells: Sequence[CellReport], with_costs: bool) -> Listing:
    def entry(cell: CellReport | None) -> Text:
        costs = cost_wording.costs_text(cell, "\n") if cell and with_costs else ""
        said = verdict(cell) if cell else Text("")
        return Text(f"{said.text}\n{costs}".strip(), said.tone)

    by_place = {(cell.model, cell.target): cell for cell in cells}
    targets = [*dict.fromkeys(cell.target for cell in cells)]
    models = dict.fromkeys(cell.model for cell in cells)
    rows = [[Text(it), *(entry(by_place.get((it, at))) for at in targets)] for it in models]
    return Listing("", ["model", *(f"<{it}" for it in targets)], rows)


def environments(report: Report) -> list[Text]:
    """The releases behind the matrix. Nothing for opgap's own alone."""
    used = (
        it for cell in report.cells for it in (cell.environment, cell.runtime_environment) if it
    )
    named = {it.name: it for it in used if it.name != DEFAULT_ENVIRONMENT}
    return [Text(str(it), label=f"Environment {name}") for name, it in named.items()]


def change(it: Change) -> Bullet:
    headline, *rest = change_wording.change_lines(it)
    is_good = {*it.kinds} <= {"fixed", "better"}
    return Bullet(
        f"{it.name}:", Text(f" {headline}", "good" if is_good else "bad"), [*map(Text, rest)]
    )


def gate(report: Report) -> list[Text]:
    said = change_wording.gate_text(report)
    return [Text(said, "bad" if report.gate_failures else "strong")] * bool(said)
