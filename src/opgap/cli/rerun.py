"""`opgap rerun`."""

from typing import Annotated, Literal

import typer

from opgap.cli.options import (
    JsonOption,
    JunitOption,
    RunArgument,
    StoreOption,
    StrictOption,
    SummaryOption,
)
from opgap.cli.run import follow


def rerun(
    rerun: RunArgument = None,
    from_stage: Annotated[
        Literal["export", "handles", "partition", "lower", "execute", "gap"] | None,
        typer.Option(
            "--from",
            case_sensitive=False,
            help="Also repeat the chosen cells, or all, from here. For a filter alone: execute.",
        ),
    ] = None,
    models: Annotated[
        list[str] | None,
        typer.Option("--model", metavar="NAME", help="Also repeat this model's cells."),
    ] = None,
    targets: Annotated[
        list[str] | None,
        typer.Option("--target", metavar="NAME", help="Also repeat this target's cells."),
    ] = None,
    cells: Annotated[
        list[str] | None,
        typer.Option("--cell", metavar="MODEL/TARGET", help="Also repeat this cell."),
    ] = None,
    store: StoreOption = None,
    as_json: JsonOption = False,
    strict: StrictOption = False,
    junit: JunitOption = None,
    summary: SummaryOption = None,
) -> None:
    """Repeat a run's failed and unfinished stages, as a new run."""
    rerun = rerun or "latest"
    follow(**locals())
