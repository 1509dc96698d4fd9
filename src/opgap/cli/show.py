"""`opgap show`."""

import gc
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from opgap.cli.options import CostsOption, JsonOption, RunArgument, StoreOption
from opgap.cli.terminal import RESULTS, plain, print_json
from opgap.configs.errors import ConfigError, OpgapError

if TYPE_CHECKING:
    from opgap.artifacts.report.schema import Report
    from opgap.artifacts.runs.folder import RunFolder
    from opgap.artifacts.runs.reading import StoredRun
    from opgap.artifacts.store.local import Store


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
    store: StoreOption = None,
    as_json: JsonOption = False,
    costs: CostsOption = False,
) -> None:
    """Print a run's results, a cell's operator table or plan, or one tensor."""
    # All that it imports lives until it exits, a moment from now.
    gc.disable()
    from opgap.artifacts.runs.folder import RunFolder
    from opgap.artifacts.store.opening import open_store
    from opgap.cli.summary import print_summary

    opened = open_store(store)
    if cell is None and run and ("/" in run or (handle is not None and _is_a_model(opened, run))):
        run, cell = None, run
    folder = RunFolder.find(opened, run)
    views = {
        "--plan": plan,
        f"--overlay {overlay}": overlay is not None,
        f"--handle {handle}": handle is not None,
        f"--nodes {nodes}": nodes is not None,
    }
    asked = [option for option, is_asked in views.items() if is_asked]
    if len(asked) > 1:
        raise ConfigError(f"Give one of {' and '.join(asked)}.")
    if cell is None and not asked:
        report = folder.report()
        if as_json:
            print_json(report if report.operator_tables else _with_operators(folder))
        else:
            print_summary(RESULTS, report, store, costs)
        return
    # Only now, since Arrow takes a third of the time.
    from opgap.artifacts.runs.reading import StoredRun
    from opgap.cli import details
    from opgap.cli.across import print_across_targets
    from opgap.cli.nodes import print_nodes
    from opgap.cli.plan import print_plan

    stored = StoredRun(folder)
    cell = cell or _only_choice(stored.report, asked[0])
    models = {it.model.lower() for it in stored.report.cells}
    if plan:
        print_plan(RESULTS, stored, cell, every_row, as_json)
    elif overlay is not None:
        _write_overlay(stored, cell, overlay)
    elif nodes is not None:
        print_nodes(RESULTS, stored, cell, nodes, as_json)
    elif handle is None:
        details.print_operators(RESULTS, stored, cell, sort, every_row, as_json)
    elif cell.lower() in models:
        print_across_targets(RESULTS, stored, cell, handle, output_index, as_json)
    else:
        details.print_tensor(RESULTS, stored, cell, handle, sample, output_index, call, as_json)


def _with_operators(folder: "RunFolder") -> "Report":
    """The first release stored none, and a baseline needs them."""
    from opgap.artifacts.history.saved import operator_tables
    from opgap.artifacts.runs.reading import StoredRun

    run = StoredRun(folder)
    return run.report.model_copy(update={"operator_tables": operator_tables(run)})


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
