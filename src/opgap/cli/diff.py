"""`opgap diff`."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from opgap.artifacts.report.blocks import Text
from opgap.cli.folders import output_file
from opgap.cli.options import FailOnOption, JsonOption, JunitOption, StoreOption, SummaryOption
from opgap.cli.terminal import ERRORS, RESULTS, print_blocks, print_json
from opgap.configs.errors import ConfigError, NotFoundError, suggest

if TYPE_CHECKING:
    from opgap.artifacts.history.saved import Results
    from opgap.artifacts.report.schema import Change, Report, Unjudged
    from opgap.artifacts.store.local import Store
    from opgap.configs.gates import Gate

_SIDE_HELP = (
    "RUN, TARGET or @ENVIRONMENT (of the latest run), RUN/TARGET, or a file that --json printed."
)


def diff(
    before: Annotated[
        str | None, typer.Argument(help=f"{_SIDE_HELP} Default: each cell's previous run.")
    ] = None,
    after: Annotated[
        str | None, typer.Argument(help=f"{_SIDE_HELP} Default: the latest run.")
    ] = None,
    store: StoreOption = None,
    as_json: JsonOption = False,
    fail_on: FailOnOption = None,
    junit: JunitOption = None,
    summary: SummaryOption = None,
) -> None:
    """Say what changed between two runs or two targets, and which operator moved."""
    from opgap.artifacts.pages.junit import write_junit
    from opgap.artifacts.pages.markdown import write_summary
    from opgap.artifacts.report import sections
    from opgap.artifacts.store.opening import open_store
    from opgap.configs.gates import read_gates

    gates = read_gates(fail_on)
    later, changes, unjudged = _compare(open_store(store), before, after or "latest", gates)
    if gates and not changes:
        raise ConfigError(
            f"No cell of run {later.run} has a result on both sides, so --fail-on has nothing to"
            " judge. Name two runs or files in which one model ran on one target."
        )
    found = {"changes": tuple(changes), "unjudged": tuple(unjudged) * bool(gates), "fail_on": gates}
    report = later.model_copy(update=found)
    failing = [cell for cell in report.cells if cell.name in report.gate_failures]
    if file := output_file(junit, "--junit"):
        write_junit(file, report, failing)
    if file := output_file(summary, "--summary"):
        write_summary(file, report, failing)
    if as_json:
        print_json(
            {
                "format": report.format,
                "run": report.run,
                "changes": changes,
                "unjudged": report.unjudged,
            }
        )
    else:
        shown = [sections.change(it) for it in changes if it.kinds or it.differences]
        said = f"{len(changes) - len(shown)} cell(s) did not change." * (len(shown) < len(changes))
        said = (
            said if changes else f"No cell of run {report.run} has a counterpart to compare with."
        )
        print_blocks(RESULTS, [*shown, *[Text(said)] * bool(said)])
    print_blocks(ERRORS if as_json else RESULTS, sections.gate(report))
    raise typer.Exit(1 if report.gate_failures else 0)


def _compare(
    store: "Store", before: str | None, after: str, gates: "Sequence[Gate]"
) -> "tuple[Report, list[Change], list[Unjudged]]":
    from opgap.artifacts.history.baselines import History, compare_runs
    from opgap.artifacts.runs.reading import StoredRun

    later, later_target = _side(store, after)
    if before is None:
        assert isinstance(later, StoredRun)
        changes = (history := History(later, gates)).changes()
        return later.report, changes, history.unjudged(changes)
    earlier, earlier_target = _side(store, before)
    one = earlier_target or later_target
    targets = (earlier_target or one, later_target or one) if one else None
    is_one_run = isinstance(earlier, StoredRun) and isinstance(later, StoredRun)
    is_one_run = is_one_run and earlier.report.run == later.report.run
    if is_one_run and (not targets or targets[0] == targets[1]):
        raise ConfigError(f"Both sides are run {later.report.run}. Name two runs or two targets.")
    return later.report, *compare_runs(earlier, later, targets, gates)


def _side(store: "Store", text: str) -> "tuple[Results, str | None]":
    from opgap.artifacts.history.saved import SavedReport
    from opgap.artifacts.runs.folder import RunFolder
    from opgap.artifacts.runs.reading import StoredRun
    from opgap.configs.gates import names_a_file
    from opgap.configs.paths import resolve_written

    if names_a_file(text, Path.cwd()) or Path(text).is_fifo():
        try:
            content = resolve_written(text, Path.cwd()).read_bytes()
        except (ValueError, IsADirectoryError) as error:
            raise ConfigError(str(error)) from None
        return SavedReport.parse(content, text), None
    latest = StoredRun(RunFolder.find(store))
    targets = {cell.target.lower(): cell.target for cell in latest.report.cells}
    if text.lower() in targets or text.startswith("@"):
        return latest, targets.get(text.lower(), text)
    run, _, target = text.partition("/")
    try:
        return StoredRun(RunFolder.find(store, run)), target or None
    except NotFoundError:
        if target or run[:1].isdigit():
            raise
        hint = suggest(text, targets.values())
        raise NotFoundError(
            f"'{text}' is neither a run nor a target of the latest run. {hint}"
        ) from None
