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
    run: RunArgument = None,
    from_stage: Annotated[
        Literal["export", "handles", "partition", "lower", "execute", "gap"] | None,
        typer.Option(
            "--from",
            case_sensitive=False,
            help="Also repeat the chosen cells, or all, from here. For a filter alone: execute.",
        ),
    ] = None,
    model: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Also repeat this model's cells.")
    ] = None,
    target: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Also repeat this target's cells.")
    ] = None,
    cell: Annotated[
        list[str] | None, typer.Option(metavar="MODEL/TARGET", help="Also repeat this cell.")
    ] = None,
    store: StoreOption = None,
    as_json: JsonOption = False,
    strict: StrictOption = False,
    junit: JunitOption = None,
    summary: SummaryOption = None,
) -> None:
    """Repeat a run's failed and unfinished stages, as a new run."""
    from opgap.artifacts.runs.folder import RunFolder
    from opgap.artifacts.store.opening import open_store
    from opgap.flows.commands.launch import launch_rerun
    from opgap.flows.scheduling.starting import Rerun

    wanted = Rerun(
        RunFolder.find(open_store(store), run), from_stage, model or (), target or (), cell or ()
    )
    follow(
        lambda observer: launch_rerun(wanted, observer, strict, junit),
        store,
        as_json,
        strict,
        summary=summary,
    )
