"""`opgap setup`."""

from typing import Annotated, Literal

import typer

from opgap.artifacts.report.blocks import Listing, Text
from opgap.cli.options import PythonOption
from opgap.cli.terminal import ERRORS, RESULTS, plain, print_blocks


def setup(
    what: Annotated[
        Literal["arm"],
        typer.Argument(metavar="arm", case_sensitive=False, help="The emulator of a phone's CPU."),
    ],
    llm: Annotated[
        bool,
        typer.Option(
            "--llm",
            help="Also for ExecuTorch's own attention and cache kernels, which takes 1.2 GB more.",
        ),
    ] = False,
    qemu: Annotated[
        str | None, typer.Option(metavar="PATH", help="Use this qemu-aarch64, and fetch none.")
    ] = None,
    channel: Annotated[
        str, typer.Option(metavar="URL", help="A mirror of conda-forge.")
    ] = "conda-forge",
    python: PythonOption = None,
) -> None:
    """Fetch the Arm emulator into opgap's cache, and check it against known answers."""
    from opgap.configs.environments import Environment
    from opgap.configs.loading import Request
    from opgap.flows.commands.emulator_setup import set_up_emulator
    from opgap.tasks.workers.environments import toolchain_of

    def tell(news: str) -> None:
        ERRORS.print(plain(news), soft_wrap=True)

    toolchain = toolchain_of(Request(python=python).environment() or Environment(), what, tell)
    checked = set_up_emulator(toolchain, qemu, channel, llm, tell)
    rows = [
        [Text(cpu), Text(f"not usable: {problem}", "bad") if problem else Text("right", "good")]
        for cpu, problem in checked.problems.items()
    ]
    print_blocks(RESULTS, [Listing("", ("cpu", f"under {checked.version}"), rows)])
    raise typer.Exit(int(any(checked.problems.values())))
