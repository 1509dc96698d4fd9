"""`opgap check`."""

from typing import Annotated

import typer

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
from opgap.cli.run import follow
from opgap.configs.errors import ConfigError

SETTINGS = {"allow_interspersed_args": False, "ignore_unknown_options": True}


def check(
    script: Annotated[
        list[str],
        typer.Argument(
            metavar="(SCRIPT.py | -m MODULE | COMMAND) [ARG]...",
            help="As after 'python', or a command that pip has installed.",
        ),
    ],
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
    prompts: PromptsOption = None,
    tokens: TokensOption = None,
) -> None:
    """Run your export script unchanged, and check the programs that it makes.

    Options go before the script. What follows it is the script's own.
    """
    if script == ["-m"]:
        raise ConfigError("-m needs a module, as in: opgap check -m package.export")
    if script[0].startswith("-") and script[0] != "-m":
        raise ConfigError(
            f"'opgap check' has no option {script[0]}. The script brings its own model and target,"
            " and its arguments go after it."
        )
    follow(**locals())
