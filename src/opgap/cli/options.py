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
