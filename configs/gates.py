"""What counts as a change from the baseline, and which changes fail a run."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo

from opgap.configs.errors import ConfigError
from opgap.configs.schema import Settings, as_list, choose, find_path, folder_of

Gate = Literal["worse", "slower", "larger", "less-delegated"]
Margin = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class Margins(Settings):
    """How much a cell has to change from one run to the next to be reported."""

    sqnr_db: Margin = 3.0
    metric: Margin = 0.005
    """Of a figure above 1, that share of it."""
    latency_percent: Margin = 50.0
    size_percent: Margin = 5.0


def _split(given: Any) -> list[str]:
    words = (it for text in as_list(given) for it in re.split(r"[,\s]+", str(text)) if it)
    return [*dict.fromkeys(choose(it.replace("_", "-"), get_args(Gate), "change") for it in words)]


def read_gates(given: Any) -> tuple[Gate, ...]:
    """Those that --fail-on names."""
    try:
        gates: Any = tuple(_split(given or ()))
    except ValueError as error:
        raise ConfigError(f"--fail-on: {error}") from None
    if given and not gates:
        raise ConfigError(f"--fail-on is empty. Name some of: {', '.join(get_args(Gate))}.")
    return gates  # type: ignore[no-any-return]


def names_a_file(baseline: str, folder: Path) -> bool:
    """If not, it names a run."""
    return baseline.lower().endswith(".json") or (folder / baseline).is_file()


def _locate(baseline: str, info: ValidationInfo) -> str:
    folder = folder_of(info)
    is_file = folder and names_a_file(baseline, folder)
    return str(find_path(baseline, folder)) if folder and is_file else baseline


Gates = Annotated[tuple[Gate, ...], BeforeValidator(_split)]
Baseline = Annotated[str, AfterValidator(_locate)]
"""A run, or the absolute path of a file that --json has printed."""
