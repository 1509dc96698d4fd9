"""`opgap ui` and `opgap schedule`, which both serve until they are stopped."""

import shlex
import webbrowser
from typing import TYPE_CHECKING, Annotated

import typer

from opgap.cli.options import JunitOption, StoreOption, StrictOption
from opgap.cli.terminal import ERRORS, RESULTS, plain

if TYPE_CHECKING:
    from opgap.flows.commands.serving import Serving

PortOption = Annotated[
    int | None,
    typer.Option(
        min=0,
        max=65535,
        metavar="N",
        help="For opgap's own server. Default: 4200, or else a free one.",
    ),
]


def ui(
    port: PortOption = None,
    browser: Annotated[bool, typer.Option(help="Open the UI in a browser.")] = True,
    store: StoreOption = None,
) -> None:
    """Open the Prefect UI with every earlier run, and serve the history, reports and retries."""
    from opgap.artifacts.store.opening import open_store
    from opgap.flows.commands.serving import serve

    def on_ready(serving: "Serving") -> None:
        _say(f"History: {serving.history_url}\nPrefect UI: {serving.ui_url}\nPress Ctrl-C to stop.")
        if browser and RESULTS.is_terminal:
            webbrowser.open(serving.ui_url)

    serve(open_store(store), port, None, on_ready, _warn)


def schedule(
    sweep: Annotated[
        str, typer.Argument(metavar="SWEEP.yaml", help="It is read afresh for each run.")
    ],
    cron: Annotated[
        str, typer.Option(metavar="EXPRESSION", help="As in '0 2 * * *' for 02:00 every night.")
    ],
    timezone: Annotated[str, typer.Option(metavar="ZONE", help="As in Europe/Berlin.")] = "UTC",
    work_pool: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Leave the runs to this Prefect work pool's workers."),
    ] = None,
    port: PortOption = None,
    store: StoreOption = None,
    strict: StrictOption = False,
    junit: JunitOption = None,
    hunt_minutes: Annotated[
        float | None,
        typer.Option(
            "--hunt", metavar="MINUTES", help="Hunt on the file's targets, and leave its models."
        ),
    ] = None,
) -> None:
    """Run a sweep or a hunt on a schedule, as a Prefect deployment."""
    from opgap.artifacts.store.opening import open_store
    from opgap.configs.errors import ConfigError
    from opgap.configs.hunt import HuntRequest
    from opgap.configs.loading import Request

    if hunt_minutes is not None and (strict or junit):
        raise ConfigError("--strict and --junit are for a sweep. Leave them out with --hunt.")
    request = (
        Request(file=sweep)
        if hunt_minutes is None
        else HuntRequest(sweep_file=sweep, minutes=hunt_minutes)
    )
    name, chosen = request.load().name, open_store(store)
    chosen.prepare()
    from opgap.flows.commands.deployments import Nightly
    from opgap.flows.commands.serving import serve

    def on_ready(serving: "Serving") -> None:
        _say(f"Scheduled {name} at '{cron}' ({timezone}).")
        _say(
            f"History: {serving.history_url}\n" * serving.will_wait
            + f"Prefect UI: {serving.ui_url}"
        )
        if work_pool:
            worker = shlex.join(
                [
                    f"PREFECT_API_URL={serving.api_url}",
                    "prefect",
                    "worker",
                    "start",
                    "--pool",
                    work_pool,
                ]
            )
            _say(f"Its runs need a worker: {worker}")
        if serving.will_wait:
            _say("The schedule runs for as long as this command does. Press Ctrl-C to stop.")

    serve(
        chosen,
        port,
        Nightly(sweep, cron, timezone, work_pool, strict, junit, hunt_minutes),
        on_ready,
        _warn,
    )


def _say(text: str) -> None:
    RESULTS.print(plain(text), soft_wrap=True)


def _warn(text: str) -> None:
    ERRORS.print(plain("Warning: ", "yellow") + plain(text))
