"""`opgap run`."""

import os
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any

import typer

from opgap.cli.folders import output_file
from opgap.cli.options import (
    BaselineOption,
    CalibrationOption,
    CallsOption,
    CostsOption,
    CpuOption,
    DevtoolsOption,
    FailOnOption,
    InputsOption,
    JsonOption,
    JunitOption,
    MetricOption,
    PromptsOption,
    PythonOption,
    SizesOption,
    StoreOption,
    StrictOption,
    SummaryOption,
    TapsOption,
    TokenizerOption,
    TokensOption,
)
from opgap.cli.terminal import ERRORS, RESULTS, plain, print_json

if TYPE_CHECKING:
    from opgap.artifacts.runs.folder import RunFolder

EXIT_INTERRUPTED = 130


def run(
    sweep_file: Annotated[
        str | None,
        typer.Argument(
            metavar="[SWEEP.yaml]", help="A sweep file, or one that ships: demo, nightly."
        ),
    ] = None,
    models: Annotated[
        list[str] | None,
        typer.Option(
            "--model",
            metavar="SOURCE",
            help="file.py:function, package.module:function, model.pt2, timm:NAME,"
            " torchvision:NAME, hf:REPO, or a model's name in the sweep file. Repeatable.",
        ),
    ] = None,
    targets: Annotated[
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
    python: PythonOption = None,
    cpu: CpuOption = None,
    tokenizer: TokenizerOption = None,
    metrics: MetricOption = None,
    sizes: SizesOption = None,
    program: Annotated[
        str | None,
        typer.Option(metavar="FILE.pte", help="Check this finished program against the model."),
    ] = None,
    prompts: PromptsOption = None,
    tokens: TokensOption = None,
) -> None:
    """Run models × targets, and name the operators behind each gap."""
    follow(**locals())


def follow(
    as_json: bool,
    summary: str | None = None,
    costs: bool = False,
    then: Callable[["RunFolder"], None] = lambda run: None,
    **parameters: Any,
) -> None:
    """Runs the flow with these parameters, shows its progress and results, and exits."""
    from opgap.artifacts.pages.markdown import write_summary
    from opgap.cli.progress import progress_display
    from opgap.cli.summary import command_text, print_summary
    from opgap.flows.commands.launch import launch
    from opgap.flows.starting import Launch

    options = Launch.of(**parameters)
    store, strict = options.store, options.strict
    summary_file = output_file(summary, "--summary")
    display = progress_display(ERRORS)
    try:
        with display:
            made = launch(options, display, is_last=True)
    except KeyboardInterrupt as signal:
        kept = (
            f" To finish it: {command_text('rerun', display.run.id, store=store)}"
            if display.run
            else ""
        )
        if display.run and (header := display.run.header()).is_fix and header.parent:
            then(display.run)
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
