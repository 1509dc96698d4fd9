"""Options that several commands share."""

from typing import Annotated, Literal

import typer

StoreOption = Annotated[
    str | None,
    typer.Option(
        "--store", metavar="DIR", help="Where results are kept. Default: OPGAP_STORE, else .opgap/"
    ),
]
JsonOption = Annotated[
    bool, typer.Option("--json", help="Print JSON on standard output, and nothing else.")
]
StrictOption = Annotated[
    bool, typer.Option("--strict", help="Fail also for a cell that could not run.")
]
JunitOption = Annotated[
    str | None, typer.Option("--junit", metavar="FILE", help="Also write the results as JUnit XML.")
]
RunArgument = Annotated[
    str | None,
    typer.Argument(metavar="[RUN]", help="A run's id, or its start or end. Default: the latest."),
]


InputsOption = Annotated[
    list[str] | None,
    typer.Option(
        metavar="PATH",
        help="Test samples: tensor files, images, text, or a loader as data.py:samples.",
    ),
]
CalibrationOption = Annotated[
    list[str] | None,
    typer.Option(metavar="PATH", help="Calibration samples. Default: the test samples."),
]
BaselineOption = Annotated[
    str | None,
    typer.Option(
        metavar="RUN|FILE",
        help="Compare with this run, or with a file that --json printed, and not with the"
        " previous run.",
    ),
]
FailOnOption = Annotated[
    list[str] | None,
    typer.Option(
        metavar="CHANGES",
        help="Fail also for these changes, with commas between them: worse, slower, larger,"
        " less-delegated.",
    ),
]
SummaryOption = Annotated[
    str | None,
    typer.Option(metavar="FILE", help="Also write short Markdown, as for a pull request."),
]
CostsOption = Annotated[
    bool,
    typer.Option("--costs", help="Give latency, size and the delegated share beside each verdict."),
]
DevtoolsOption = Annotated[
    bool, typer.Option("--devtools", help="Also write each cell's ETRecord and ETDump.")
]
TapsOption = Annotated[
    Literal["all", "failing"] | None,
    typer.Option(
        case_sensitive=False,
        help="Measure the operators of all cells (the default), or only of those that fail or"
        " got worse, which is quicker.",
    ),
]


CallsOption = Annotated[
    int | None,
    typer.Option(
        metavar="N",
        min=1,
        help="How many calls a model with state gets for each sample. Default: 8.",
    ),
]
PythonOption = Annotated[
    str | None,
    typer.Option(
        metavar="PATH",
        help="Export, lower and run in this environment: an interpreter, or a virtual environment's"
        " folder. Nothing is installed into it.",
    ),
]
CpuOption = Annotated[
    str | None,
    typer.Option(
        metavar="CORE",
        help="Run XNNPACK and the CPU kernels on this emulated Arm core: cortex-a53, cortex-a76,"
        " cortex-a710 or sme2. It needs 'opgap setup arm'.",
    ),
]
TokenizerOption = Annotated[
    str | None,
    typer.Option(
        metavar="REPO|PATH", help="Turns --prompts, and --inputs that are text, into tokens."
    ),
]
MetricOption = Annotated[
    list[str] | None,
    typer.Option(
        "--metric",
        metavar="METRIC",
        help="As in a sweep file: accuracy, or with a limit 'accuracy: {max_drop: 0.01}'."
        " Repeatable.",
    ),
]
SizesOption = Annotated[
    str | None,
    typer.Option(
        "--sizes",
        metavar="SIZES",
        help="The dynamic sizes to try: 1,17,64, or by name '{x.0: [1, 4], x.1: 8}'.",
    ),
]
PromptsOption = Annotated[
    list[str] | None,
    typer.Option(
        metavar="PATH",
        help="Let a language or speech model generate from these: text with a prompt on each line,"
        " or recordings. Repeatable.",
    ),
]
TokensOption = Annotated[
    int | None, typer.Option(metavar="N", min=1, help="For each prompt. Default: 32.")
]
