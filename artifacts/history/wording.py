"""A history in words, the same in every place that shows one."""

from collections.abc import Iterator, Sequence

from opgap.artifacts.history.nights import CellHistory, CellNight, StoreHistory, SweepHistory
from opgap.artifacts.report.blocks import Block, Bullet, Listing, Section, Text
from opgap.artifacts.report.wording import listed

NIGHTS_SHOWN = 30
MARKS = {"pass": "·", "gap": "×", "error": "!", "not_run": "?"}
_LEGEND = "· pass  × gap  ! error  ? did not run. Each mark is a night's first result."
_URGENCY = "bad", "idle", "known", "good"


def date_of(run: str) -> str:
    return f"{run[:4]}-{run[4:6]}-{run[6:8]} {run[9:11]}:{run[11:13]}"


def last_nights(sweep: SweepHistory) -> list[str]:
    return [*sweep.nights][-NIGHTS_SHOWN:]


def cells_shown(sweep: SweepHistory) -> list[CellHistory]:
    """Those of the last nights: what fails first, and of that the newest."""
    oldest = min(last_nights(sweep)[0], sweep.last_night)
    cells = [it for it in sweep.cells if it.now.run.night >= oldest]
    cells.sort(key=lambda it: it.breaking.run.night if it.breaking else "", reverse=True)
    return sorted(cells, key=lambda it: _URGENCY.index(it.now.cell.tone))


def since_text(cell: CellHistory) -> str:
    """As in 'Fails since 2027-01-03 02:00 UTC, on 4 night(s)'."""
    if not cell.breaking:
        return ""
    since = f"since {date_of(cell.breaking.run.night)} UTC, on {len(cell.failures)} night(s)"
    return f"Fails {since}{'' if cell.has_passed else ', and has no pass on record'}"


def changed_text(cell: CellHistory) -> str:
    if not (cell.breaking and cell.has_passed and (changed := cell.breaking.cell.changed)):
        return ""
    when = "from the pinned baseline" if cell.breaking.run.has_pinned_baseline else "that night"
    return f"Different {when}: {changed.rstrip('.')}."


def standing_text(sweep: SweepHistory, cell: CellHistory) -> str:
    """Its latest result, and whether that is the last night's first."""
    run, first = cell.now.run, cell.nights[cell.now.run.night].first
    retried = ", after a retry" * (cell.now.cell.text != first.cell.text)
    old = f", on {date_of(run.night)}" * (run.night != sweep.last_night)
    return f"{cell.now.cell.text}{retried}{old}"


def last_night_text(sweep: SweepHistory) -> str:
    first, *retries = (
        f"{it.counts}{' (stopped)' * (not it.is_finished)}" for it in sweep.last_runs
    )
    retried = f". After a retry: {retries[-1]}" if retries else ""
    return f"{date_of(sweep.last_night)} UTC: {first}{retried}."


def upgrade_texts(sweep: SweepHistory) -> dict[str, str]:
    return {
        night: "ExecuTorch " + ", ".join(f"{then} -> {now}" for then, now in sorted(releases))
        for night, releases in sweep.upgrades(last_nights(sweep)).items()
    }


def unreadable_text(history: StoreHistory) -> str:
    runs = history.unreadable
    return f"Left out, since they cannot be read: {listed(runs)}." * bool(runs)


def of_sweep(sweep: SweepHistory) -> Section:
    nights, cells = last_nights(sweep), cells_shown(sweep)
    rows: list[list[str | Text]] = [
        [it.name, _strip(it, nights), Text(standing_text(sweep, it), it.now.cell.tone)]
        for it in cells
    ]
    parts: list[Block] = [
        Listing("", ["cell", f"=last {len(nights)} night(s)", "now"], rows),
        Text(_LEGEND, "quiet"),
        *(Text(it, label=date_of(night)) for night, it in upgrade_texts(sweep).items()),
        *(Bullet(f"{it.name}:", Text(""), [*_failure(it)]) for it in cells if it.breaking),
    ]
    return Section(sweep.name, parts, Text(last_night_text(sweep)))


def of_cell(cell: CellHistory, most_nights: int) -> list[Block]:
    """Since when it fails, and a row for each of its last nights."""
    nights = [*reversed(cell.nights.items())][:most_nights]
    rows = [[date_of(night), *_columns(it)] for night, it in nights]
    headings = "=night, UTC", "first result", "retries", "different from its baseline"
    title = f"The last {len(nights)} of {len(cell.nights)} night(s)"
    return [*_failure(cell), Listing(title, headings, rows)]


def _failure(cell: CellHistory) -> Iterator[Text]:
    if cell.breaking:
        yield Text(f"{since_text(cell)}. {changed_text(cell)}".strip())
        yield Text(cell.failures[-1].cell.problem)


def _strip(cell: CellHistory, nights: Sequence[str]) -> str:
    own = map(cell.nights.get, nights)
    return "".join(MARKS[it.first.cell.verdict] if it else "\N{NO-BREAK SPACE}" for it in own)


def _columns(night: CellNight) -> list[str | Text]:
    first = night.first.cell
    retries = (f"{it.cell.text} on {date_of(it.run.run)}" for it in night.retries)
    return [Text(first.text, first.tone), "; ".join(retries), first.changed]
