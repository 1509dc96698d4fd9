"""`opgap diff`."""

from typing import TYPE_CHECKING, Annotated

import typer

from opgap.cli.options import JsonOption, StoreOption
from opgap.cli.terminal import RESULTS, plain, print_json
from opgap.configs.errors import ConfigError, NotFoundError, suggest

if TYPE_CHECKING:
    from opgap.artifacts.runs.reading import StoredRun
    from opgap.artifacts.store.local import Store

_SIDE_HELP = "RUN, TARGET (of the latest run) or RUN/TARGET."


def diff(
    before: Annotated[
        str | None, typer.Argument(help=f"{_SIDE_HELP} Default: each cell's previous run.")
    ] = None,
    after: Annotated[
        str | None, typer.Argument(help=f"{_SIDE_HELP} Default: the latest run.")
    ] = None,
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """Say what changed between two runs or two targets, and which operator moved."""
    from opgap.artifacts.history.baselines import History, compare_runs
    from opgap.artifacts.store.opening import open_store
    from opgap.cli.summary import print_change

    chosen = open_store(store)
    later, later_target = _side(chosen, after or "latest")
    if before is None:
        changes = History(later).changes()
    else:
        earlier, earlier_target = _side(chosen, before)
        one = earlier_target or later_target
        targets = (earlier_target or one, later_target or one) if one else None
        if earlier.folder == later.folder and (not targets or targets[0] == targets[1]):
            raise ConfigError(
                f"Both sides are run {later.folder.id}. Name two runs or two targets."
            )
        changes = compare_runs(earlier, later, later.folder.header().sweep.margins, targets)
    if as_json:
        print_json({"format": later.report.format, "run": later.folder.id, "changes": changes})
        return
    shown = [change for change in changes if change.kinds or change.differences]
    for change in shown:
        print_change(RESULTS, change)
    if not changes:
        RESULTS.print(plain(f"No cell of run {later.folder.id} has a counterpart to compare with."))
    elif len(shown) < len(changes):
        RESULTS.print(plain(f"{len(changes) - len(shown)} cell(s) did not change."))


def _side(store: "Store", text: str) -> "tuple[StoredRun, str | None]":
    from opgap.artifacts.runs.folder import RunFolder
    from opgap.artifacts.runs.reading import StoredRun

    latest = StoredRun(RunFolder.find(store))
    targets = {cell.target.lower(): cell.target for cell in latest.report.cells}
    if text.lower() in targets:
        return latest, targets[text.lower()]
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
