"""`opgap show`."""

from typing import Annotated, Literal

import typer

from opgap.cli.options import JsonOption, RunArgument, StoreOption
from opgap.cli.terminal import RESULTS, print_json
from opgap.configs.errors import ConfigError


def show(
    run: RunArgument = None,
    cell: Annotated[
        str | None, typer.Argument(metavar="[CELL]", help="MODEL/TARGET: print its operators.")
    ] = None,
    handle: Annotated[
        int | None, typer.Option(metavar="N", help="Print this operator's tensor.")
    ] = None,
    sample: Annotated[int, typer.Option(metavar="N", help="The tensor's sample.")] = 0,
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
            "--plan", help="Print the cell's partitions, and why each other node is on the CPU."
        ),
    ] = False,
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """Print a run's results, a cell's operator table or plan, or one tensor."""
    from opgap.artifacts.reading import StoredRun
    from opgap.artifacts.runs import RunFolder
    from opgap.artifacts.store import Store
    from opgap.cli import details, summary
    from opgap.cli.plan import print_plan

    if cell is None and run is not None and "/" in run:
        run, cell = None, run
    stored = StoredRun(RunFolder.find(Store.at(store), run))
    if cell is None and (plan or handle is not None):
        if len(stored.report.cells) > 1:
            example, option = (
                stored.report.cells[0].name,
                "--plan" if plan else f"--handle {handle}",
            )
            raise ConfigError(
                f"{option.split()[0]} needs a cell, as in: opgap show {example} {option}"
            )
        cell = stored.report.cells[0].name
    if cell is None and as_json:
        print_json(stored.report)
    elif cell is None:
        summary.print_summary(RESULTS, stored.report, store)
    elif plan:
        print_plan(RESULTS, stored, cell, every_row, as_json)
    elif handle is None:
        details.print_operators(RESULTS, stored, cell, sort, every_row, as_json)
    else:
        details.print_tensor(RESULTS, stored, cell, handle, sample, output_index, as_json)
