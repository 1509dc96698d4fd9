"""`opgap gc`."""

from contextlib import nullcontext
from datetime import timedelta
from typing import Annotated

import typer
from rich.filesize import decimal

from opgap.cli.amounts import amount, max_bytes
from opgap.cli.options import StoreOption
from opgap.cli.terminal import RESULTS, plain

_SECONDS = {"s": 1, "min": 60, "h": 3600, "d": 86400, "days": 86400, "w": 7 * 86400}


def gc(
    older_than: Annotated[
        str | None, typer.Option(metavar="AGE", help="Remove runs older than this: 12h, 30d, 4w.")
    ] = None,
    max_size: Annotated[
        str | None,
        typer.Option(
            metavar="SIZE", help="Remove the oldest runs until the store fits: 500MB, 20GB."
        ),
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Only say what would be removed.")
    ] = False,
    store: StoreOption = None,
) -> None:
    """Remove old runs, and whatever no remaining run refers to."""
    from opgap.artifacts.pages.history import write_history
    from opgap.artifacts.runs.folder import RunFolder
    from opgap.artifacts.runs.pruning import plan_pruning
    from opgap.artifacts.store.opening import open_store

    age = (
        None
        if older_than is None
        else timedelta(seconds=amount(older_than, _SECONDS, "--older-than", "30d"))
    )
    size = None if max_size is None else max_bytes(max_size, "20GB")
    chosen = open_store(store)
    RunFolder.find(chosen)
    with nullcontext() if dry_run else chosen.locked():
        pruning = plan_pruning(chosen, age, size)
        if not dry_run:
            pruning.carry_out(chosen)
            if pruning.runs:
                write_history(chosen)
    verb = "Would remove" if dry_run else "Removed"
    lines = [f"{verb} run {run}" for run in pruning.runs]
    lines.append(
        f"{verb} {len(pruning.runs)} run(s) and {len(pruning.folders) - len(pruning.runs)} stored"
        f" result(s): {decimal(pruning.freed_bytes)}."
        f" Left: {pruning.kept_runs} run(s), {decimal(pruning.kept_bytes)}."
    )
    if pruning.live_runs:
        lines.append(
            f"Run {pruning.live_runs[0]} is still going, so stored results stay until it ends."
        )
    elif size is not None and pruning.kept_bytes > size:
        lines.append(
            f"That is over {max_size}, since each sweep's latest run and its baseline stay."
        )
    RESULTS.print(plain("\n".join(lines)))
