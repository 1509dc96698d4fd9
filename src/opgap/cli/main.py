"""The `opgap` command. Each subcommand imports what it needs, so that help and errors are quick."""

import atexit
import sys
from gc import freeze, set_threshold
from typing import Annotated

import typer

from opgap.cli import (
    check,
    diff,
    doctor,
    fix,
    gc,
    hunt,
    importing,
    repro,
    rerun,
    run,
    serve,
    setup,
    show,
)
from opgap.cli.signals import stop_on_signals
from opgap.cli.terminal import ERRORS, plain
from opgap.configs.errors import NOT_ON_WINDOWS, ConfigError, NotFoundError, OpgapError
from opgap.tasks.workers.failures import describe

EXIT_FAILED = 1
EXIT_USAGE = 2
_OBJECTS_PER_COLLECTION = 50_000

app = typer.Typer(
    help="Finds the operator that broke your ExecuTorch model's numbers. Try: opgap run demo",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command(context_settings=check.SETTINGS)(check.check)
_DAILY = (run.run, rerun.rerun, show.show, fix.fix, repro.repro, diff.diff, hunt.hunt)
for command in (*_DAILY, serve.schedule, serve.ui, gc.gc):
    app.command()(command)
app.command("import")(importing.import_dump)
app.command()(doctor.doctor)
app.command()(setup.setup)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib import metadata

        print(f"opgap {metadata.version('opgap')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Print the version."
        ),
    ] = False,
) -> None:
    pass


def main() -> None:
    if sys.platform == "win32":
        sys.exit(NOT_ON_WINDOWS)
    stop_on_signals()
    # Or the interpreter would search what was imported for garbage, often and again as it exits.
    set_threshold(_OBJECTS_PER_COLLECTION)
    atexit.register(freeze)
    try:
        app(prog_name="opgap")
    except (OpgapError, OSError) as error:
        ERRORS.print(plain("Error: ", "bold red") + plain(describe(error)), soft_wrap=True)
        sys.exit(EXIT_USAGE if isinstance(error, ConfigError | NotFoundError) else EXIT_FAILED)
