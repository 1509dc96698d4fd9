"""`opgap fix`."""

from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from opgap.cli.amounts import max_bytes
from opgap.cli.options import JsonOption, RunArgument, StoreOption
from opgap.cli.run import follow
from opgap.cli.terminal import ERRORS, RESULTS


def fix(
    run: RunArgument = None,
    cell: Annotated[
        list[str] | None,
        typer.Option(metavar="MODEL/TARGET", help="Only this cell. Default: every gap and error."),
    ] = None,
    seconds: Annotated[
        float | None,
        typer.Option(min=1, help="The time for each cell's search. Default: the sweep's search_s."),
    ] = None,
    output: Annotated[
        Path | None, typer.Option(metavar="DIR", help="A new or empty folder. Default: fix-RUN.")
    ] = None,
    store: StoreOption = None,
    as_json: JsonOption = False,
    max_size: Annotated[
        str | None,
        typer.Option(
            metavar="SIZE",
            help="Search for the best program of at most this size, such as 60MB, and not for the"
            " smallest that passes. A cell that passes but is larger is searched too.",
        ),
    ] = None,
) -> None:
    """Search for the cheapest change that makes each bad cell pass, as a new run."""
    from opgap.artifacts.runs.folder import RunFolder
    from opgap.artifacts.store.opening import open_store
    from opgap.cli.cures import write_cures
    from opgap.cli.folders import new_folder

    most = None
    if max_size is not None:
        most = max(int(max_size) if max_size.isdecimal() else max_bytes(max_size, "60MB"), 1)
    parent = RunFolder.find(open_store(store), run).id
    folder = new_folder(output, f"fix-{parent}")
    write = partial(write_cures, ERRORS if as_json else RESULTS, folder=folder)
    follow(
        as_json, then=write, store=store, fix=parent, cells=cell, search_s=seconds, max_bytes=most
    )
