"""`opgap import`."""

from typing import Annotated

import typer

from opgap.cli.options import JsonOption, JunitOption, PythonOption, StoreOption
from opgap.cli.run import follow


def import_dump(
    etrecord: Annotated[str, typer.Argument(metavar="ETRECORD", help="Saved when it was lowered.")],
    etdump: Annotated[str, typer.Argument(metavar="ETDUMP", help="Written when it ran.")],
    debug_buffer: Annotated[
        str | None,
        typer.Argument(
            metavar="[DEBUG_BUFFER]",
            help="Written with it. It holds the tensors. Without it there are only times.",
        ),
    ] = None,
    inputs: Annotated[
        list[str] | None,
        typer.Option(metavar="PATH", help="What the device was given. Default: the ETRecord's."),
    ] = None,
    store: StoreOption = None,
    as_json: JsonOption = False,
    junit: JunitOption = None,
    python: PythonOption = None,
) -> None:
    """Give the tables, culprits and times for an ETRecord and an ETDump from your own device."""
    files = etrecord, etdump, *filter(None, [debug_buffer])
    follow(as_json, store=store, junit=junit, imported=files, inputs=inputs, python=python)
