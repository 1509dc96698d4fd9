"""`opgap repro`."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from opgap.cli.options import StoreOption
from opgap.cli.terminal import ERRORS, RESULTS, plain
from opgap.configs.errors import ConfigError


def repro(
    names: Annotated[list[str], typer.Argument(metavar="[RUN] CELL", help="CELL is MODEL/TARGET.")],
    output: Annotated[
        Path | None, typer.Option(metavar="DIR", help="A new or empty folder. Default: repro-CELL.")
    ] = None,
    culprit: Annotated[int, typer.Option(metavar="N", min=1, help="Which of its culprits.")] = 1,
    is_private: Annotated[
        bool, typer.Option("--random", help="Use random weights and inputs, for a private model.")
    ] = False,
    store: StoreOption = None,
) -> None:
    """Write a small script that shows a cell's fault without opgap, and a bug report."""
    from opgap.artifacts.report.wording import short_op
    from opgap.artifacts.runs.folder import RunFolder
    from opgap.artifacts.runs.reading import StoredRun
    from opgap.artifacts.store.opening import open_store
    from opgap.cli.folders import new_folder
    from opgap.cli.progress import PlainProgress
    from opgap.flows.commands.reproducing import reproduce

    if len(names) > 2:
        raise ConfigError("Give one run and one cell, as in: opgap repro RUN MODEL/TARGET")
    run = StoredRun(RunFolder.find(open_store(store), names[0] if len(names) == 2 else None))
    cell = run.cell(names[-1])
    folder = new_folder(output, f"repro-{cell.name}")
    with PlainProgress(ERRORS):
        made = reproduce(run, cell.name, culprit, folder, is_private)
    from opgap.tasks.searches.repro.bug_report import printed_lines

    operators = " + ".join(short_op(row.op) for row in made.operators)
    if made.is_confirmed:
        RESULTS.print(
            plain("Confirmed: ", "bold green") + plain(f"{operators} fails without opgap.")
        )
    else:
        doubt = f"the script for {operators} does not show the cell's fault on this machine."
        RESULTS.print(plain("Not confirmed: ", "bold red") + plain(doubt))
    for line in printed_lines(made.ran)[-8:]:
        RESULTS.print(plain(f"  {line}"), soft_wrap=True)
    command = shlex.join([made.python, str(folder / "repro.py")])
    RESULTS.print(plain(f"Run it: {command}\nBug report: {folder / 'report.md'}"), soft_wrap=True)
    raise typer.Exit(0 if made.is_confirmed else 1)
