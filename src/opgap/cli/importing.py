"""`opgap import`."""

from typing import Annotated

import typer

from opgap.cli.options import JsonOption, JunitOption, StoreOption
from opgap.cli.run import follow


def import_dump(
    etrecord: Annotated[str, typer.Argument(metavar="ETRECORD", help="Saved when it was lowered.")],
    etdump: Annotated[str, typer.Argument(metavar="ETDUMP", help="Written when it ran.")],
    debug_buffer: Annotated[
        str, typer.Argument(metavar="DEBUG_BUFFER", help="Written with it. It holds the tensors.")
    ],
    inputs: Annotated[
        list[str] | None,
        typer.Option(metavar="PATH", help="What the device was given. Default: the ETRecord's."),
    ] = None,
    store: StoreOption = None,
    as_json: JsonOption = False,
    junit: JunitOption = None,
) -> None:
    """Give the tables and culprits for an ETRecord and an ETDump from your own device."""
    from opgap.artifacts.store.opening import open_store
    from opgap.configs.loading import Request
    from opgap.flows.commands.launch import launch_sweep

    request = Request(imported=(etrecord, etdump, debug_buffer), inputs=tuple(inputs or ()))
    follow(
        lambda observer: launch_sweep(open_store(store), observer, request, junit=junit),
        store,
        as_json,
        strict=False,
    )
