"""`opgap run`."""

import os
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated

import typer

from opgap.cli.folders import output_file
from opgap.cli.options import (
    BaselineOption,
    CalibrationOption,
    CallsOption,
    CostsOption,
    DevtoolsOption,
    FailOnOption,
    InputsOption,
    JsonOption,
    JunitOption,
    StoreOption,
    StrictOption,
    SummaryOption,
    TapsOption,
)
from opgap.cli.terminal import ERRORS, RESULTS, plain, print_json

if TYPE_CHECKING:
    from opgap.artifacts.runs.folder import RunFolder
    from opgap.flows.scheduling.observer import Observer

EXIT_INTERRUPTED = 130


def run(
    sweep: Annotated[
        str | None,
        typer.Argument(
            metavar="[SWEEP.yaml]", help="A sweep file, or one that ships: demo, nightly."
        ),
    ] = None,
    model: Annotated[
        list[str] | None,
        typer.Option(
            metavar="SOURCE",
            help="file.py:function, package.module:function, model.pt2, timm:NAME,"
            " torchvision:NAME, hf:REPO, or a model's name in the sweep file. Repeatable.",
        ),
    ] = None,
    target: Annotated[
        list[str] | None,
        typer.Option(
            "--target",
            metavar="TARGET",
            help="BACKEND-PRECISION, such as xnnpack-fp32 (the default) or xnnpack-int8, or a"
            " target's name in the sweep file. 'opgap doctor' lists the backends and their"
            " precisions. Repeatable.",
        ),
    ] = None,
    inputs: InputsOption = None,
    calibration: CalibrationOption = None,
    store: StoreOption = None,
    as_json: JsonOption = False,
    strict: StrictOption = False,
    junit: JunitOption = None,
    baseline: BaselineOption = None,
    fail_on: FailOnOption = None,
    summary: SummaryOption = None,
    costs: CostsOption = False,
    devtools: DevtoolsOption = False,
    taps: TapsOption = None,
    calls: CallsOption = None,
    program: Annotated[
        str | None,
        typer.Option(metavar="FILE.pte", help="Check this finished program against the model."),
    ] = None,
    prompts: Annotated[
        list[str] | None,
        typer.Option(
            metavar="PATH",
            help="Let an hf: model generate from these: text with a prompt on each line, or"
            " recordings. Repeatable.",
        ),
    ] = None,
    tokens: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="For each prompt. Default: 32.")
    ] = None,
) -> None:
    """Run models × targets, and name the operators behind each gap."""
    from opgap.artifacts.store.opening import open_store
    from opgap.configs.loading import Request
    from opgap.flows.commands.launch import launch_sweep

    request = Request(
        file=sweep,
        models=tuple(model or ()),
        targets=tuple(target or ()),
        inputs=tuple(inputs or ()),
        calibration=tuple(calibration or ()),
        baseline=baseline,
        fail_on=tuple(fail_on or ()),
        devtools=devtools,
        taps=taps,
        calls=calls,
        program=program,
        prompts=tuple(prompts or ()),
        tokens=tokens,
    )
    follow(
        lambda observer: launch_sweep(
            open_store(store), observer, request, strict, junit, is_last=True
        ),
        store,
        as_json,
        strict,
        summary=summary,
        costs=costs,
    )


def follow(
    start: Callable[["Observer"], "RunFolder"],
    store: str | None,
    as_json: bool,
    strict: bool,
    then: Callable[["RunFolder"], None] = lambda run: None,
    summary: str | None = None,
    costs: bool = False,
) -> None:
    """Shows a run's progress and its results, and exits with its status."""
    from opgap.artifacts.pages.markdown import write_summary
    from opgap.cli.progress import progress_display
    from opgap.cli.summary import command_text, print_summary

    summary_file = output_file(summary, "--summary")
    display = progress_display(ERRORS)
    try:
        with display:
            made = start(display)
    except KeyboardInterrupt as signal:
        kept = (
            f" To finish it: {command_text('rerun', display.run.id, store=store)}"
            if display.run
            else ""
        )
        if display.run and (header := display.run.header()).is_fix and header.parent:
            kept = f" To search again: {command_text('fix', header.parent, store=store)}"
        ERRORS.print(plain(f"Stopped.{kept}"), soft_wrap=True)
        raise typer.Exit(getattr(signal, "status", EXIT_INTERRUPTED)) from None
    report = made.report()
    print_summary(ERRORS if as_json else RESULTS, report, store, costs)
    then(made)
    if summary_file:
        write_summary(summary_file, report, report.failing_cells(strict))
    if as_json:
        print_json(report)
    if display.has_lost_server:
        # As Python exits, Prefect would try for seconds to send each event that is left.
        sys.stdout.flush()
        os._exit(int(report.fails(strict)))
    raise typer.Exit(int(report.fails(strict)))
