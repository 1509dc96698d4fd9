"""`opgap import`."""

from typing import Annotated

import typer

from opgap.cli.options import JsonOption, JunitOption, StoreOption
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
) -> None:
    """Give the tables, culprits and times for an ETRecord and an ETDump from your own device."""
    from opgap.artifacts.store.opening import open_store
    from opgap.configs.loading import Request
    from opgap.flows.commands.launch import launch_sweep

    files = etrecord, etdump, *filter(None, [debug_buffer])
    request = Request(imported=files, inputs=tuple(inputs or ()))
    follow(
        lambda observer: launch_sweep(open_store(store), observer, request, junit=junit),
        store,
        as_json,
        strict=False,
    )
