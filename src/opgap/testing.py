"""An assertion for a user's own tests."""

import io
from collections.abc import Mapping
from typing import Any

from rich.console import Console

from opgap.api import check
from opgap.artifacts.report.schema import CellReport
from opgap.cli.summary import print_cell
from opgap.configs.backends import DEFAULT_TARGET

__all__ = ["assert_matches"]
_MOST_CULPRITS = 3


def assert_matches(
    module: Any,
    inputs: Any,
    *,
    target: str | Mapping[str, Any] = DEFAULT_TARGET,
    min_sqnr_db: float | None = None,
) -> CellReport:
    """Raises AssertionError unless the lowered model ran, and agrees with PyTorch."""
    __tracebackhide__ = True
    cell = check(module, inputs, target=target, min_sqnr_db=min_sqnr_db)
    if cell.verdict != "pass":
        text = io.StringIO()
        print_cell(Console(file=text, width=100, color_system=None), cell, _MOST_CULPRITS)
        raise AssertionError(text.getvalue().rstrip())
    return cell
