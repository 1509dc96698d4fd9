"""`opgap show`."""

import gc
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from opgap.cli.options import CostsOption, JsonOption, RunArgument, StoreOption
from opgap.cli.terminal import RESULTS, plain, print_blocks, print_json
from opgap.configs.errors import ConfigError, OpgapError

if TYPE_CHECKING:
    from opgap.artifacts.report.schema import Report
    from opgap.artifacts.runs.folder import RunFolder
    from opgap.artifacts.runs.reading import StoredRun
    from opgap.artifacts.store.local import Store
    from opgap.cli.view import View


def show(
    run: RunArgument = None,
    cell: Annotated[
        str | None,
        typer.Argument(
            metavar="[CELL]", help="MODEL/TARGET: print its operators. Or MODEL, with --handle."
        ),
    ] = None,
    handle: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            help="Print this operator's tensor, or for a MODEL its gaps on every target.",
        ),
    ] = None,
    sample: Annotated[int, typer.Option(metavar="N", help="The tensor's sample.")] = 0,
    call: Annotated[int, typer.Option(metavar="N", help="Which of that sample's calls.")] = 0,
    output_index: Annotated[
        int, typer.Option(metavar="N", help="Which of the operator's outputs.")
    ] = 0,
    sort: Annotated[
        Literal["handle", "local", "quantization", "accumulated", "effect"],
        typer.Option(help="The operators' order. By a gap, the worst comes first."),
    ] = "handle",
    every_row: Annotated[bool, typer.Option("--all", help="List views and checks too.")] = False,
    plan: Annotated[
        bool,
        typer.Option(
            "--plan", help="Print the cell's partitions, what is left on the CPU, and their costs."
        ),
    ] = False,
    nodes: Annotated[
        int | None,
        typer.Option(metavar="N", help="Open this operator: print the nodes that it became."),
    ] = None,
    overlay: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Write the cell's graph and gaps for Model Explorer."),
    ] = None,
    history: Annotated[
        bool,
        typer.Option(
            "--history", help="Print every cell's last nights, or CELL's, and since when it fails."
        ),
    ] = False,
    store: StoreOption = None,
    as_json: JsonOption = False,
    costs: CostsOption = False,
) -> None:
    """Print a run's results, a cell's operator table or plan, one tensor, or the history."""
    # All that it imports lives until it exits, a moment from now.
    gc.disable()
    from opgap.artifacts.runs.folder import RunFolder
    from opgap.artifacts.store.opening import open_store

    opened = open_store(store)
    if cell is None and run and ("/" in run or (handle is not None and _is_a_model(opened, run))):
        run, cell = None, run
    folder = RunFolder.find(opened, run)
    views = {
        "--history": history,
        "--plan": plan,
        f"--overlay {overlay}": overlay is not None,
        f"--handle {handle}": handle is not None,
        f"--nodes {nodes}": nodes is not None,
    }
    asked = [option for option, is_asked in views.items() if is_asked]
    if len(asked) > 1:
        raise ConfigError(f"Give one of {' and '.join(asked)}.")
    if cell is None and not asked:
        return _show_run(folder, store, as_json, costs)
    if history:
        from opgap.cli.history import history_view

        return _print(history_view(opened, run and folder.header().sweep.name, cell), as_json)
    # Only now, since Arrow takes a third of the time.
    from opgap.artifacts.runs.reading import StoredRun
    from opgap.cli import details
    from opgap.cli.across import across_view
    from opgap.cli.nodes import nodes_view
    from opgap.cli.plan import plan_view

    stored = StoredRun(folder)
    cell = cell or _only_choice(stored.report, asked[0])
    models = {it.model.lower() for it in stored.report.cells}
    if overlay is not None:
        return _write_overlay(stored, cell, overlay)
    if plan:
        view = plan_view(stored, cell, every_row)
    elif nodes is not None:
        view = nodes_view(stored, cell, nodes)
    elif handle is None:
        view = details.operators_view(stored, cell, sort, every_row)
    elif cell.lower() in models:
        view = across_view(stored, cell, handle, output_index)
    else:
        view = details.tensor_view(stored, cell, handle, sample, output_index, call)
    return _print(view, as_json)


def _print(view: "View", as_json: bool) -> None:
    return print_json(view.data) if as_json else print_blocks(RESULTS, view.blocks)


def _show_run(folder: "RunFolder", store: str | None, as_json: bool, costs: bool) -> None:
    from opgap.cli.summary import print_summary

    report = folder.report()
    if as_json and not report.operator_tables:
        # Only a finished run of format 2 has stored them, and a baseline needs them.
        from opgap.artifacts.history.saved import operator_tables
        from opgap.artifacts.runs.reading import StoredRun

        report = report.model_copy(update={"operator_tables": operator_tables(StoredRun(folder))})
    return print_json(report) if as_json else print_summary(RESULTS, report, store, costs)


def _write_overlay(run: "StoredRun", cell: str, folder: Path) -> None:
    from opgap.artifacts.pages.model_explorer import write_overlay

    graph, *gaps = map(str, write_overlay(run, cell, folder))
    command = ["model-explorer", graph, *[f"--node_data_paths={','.join(gaps)}"] * bool(gaps)]
    RESULTS.print(plain(f"To open it: {shlex.join(command)}"), soft_wrap=True)


def _is_a_model(store: "Store", name: str) -> bool:
    """Of the latest run."""
    from opgap.artifacts.runs.folder import RunFolder

    try:
        models = RunFolder.find(store).header().sweep.models
    except OpgapError:
        return False
    return any(it.name.lower() == name.lower() for it in models)


def _only_choice(report: "Report", option: str) -> str:
    first, *others = report.cells
    if not others:
        return first.name
    flag = option.split()[0]
    if flag == "--handle" and all(it.model == first.model for it in others):
        return first.model
    also = f". For every target, give a model: opgap show {first.model} {option}"
    example = f"opgap show {first.name} {option}{also * (flag == '--handle')}"
    raise ConfigError(f"{flag} needs a cell, as in: {example}")
