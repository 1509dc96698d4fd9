"""`opgap hunt`."""

from typing import Annotated

import typer

from opgap.cli.options import JsonOption, PythonOption, StoreOption
from opgap.cli.run import EXIT_INTERRUPTED
from opgap.cli.terminal import ERRORS, RESULTS, plain, print_blocks, print_json


def hunt(
    sweep_file: Annotated[
        str | None,
        typer.Argument(metavar="[SWEEP.yaml]", help="For its targets, environments and resources."),
    ] = None,
    targets: Annotated[
        list[str] | None,
        typer.Option("--target", metavar="TARGET", help="Default: xnnpack-fp32. Repeatable."),
    ] = None,
    minutes: Annotated[float, typer.Option(metavar="N", help="How long to hunt.")] = 10.0,
    seed: Annotated[
        int | None, typer.Option(metavar="N", help="For the models. Default: another each time.")
    ] = None,
    python: PythonOption = None,
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """Try small random models on a backend, and report the root causes of its faults."""
    from opgap.artifacts.hunts.wording import sections
    from opgap.cli.progress import PlainProgress
    from opgap.configs.hunt import HuntRequest
    from opgap.flows.commands.launch import launch_hunt

    given = {"minutes": minutes, "seed": seed, "python": python, "store": store}
    request = HuntRequest(sweep_file=sweep_file, targets=targets or (), **given)
    try:
        with PlainProgress(ERRORS) as display:
            result = launch_hunt(request, display)
    except KeyboardInterrupt as signal:
        ERRORS.print(plain("Stopped. What it had found is kept, and the next hunt lists it."))
        raise typer.Exit(getattr(signal, "status", EXIT_INTERRUPTED)) from None
    print_blocks(ERRORS if as_json else RESULTS, sections(result))
    if as_json:
        print_json(result)
    raise typer.Exit(int(result.fails))
