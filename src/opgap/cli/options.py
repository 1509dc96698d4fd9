"""Options that several commands share."""

from typing import Annotated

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
