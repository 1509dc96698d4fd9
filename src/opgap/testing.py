"""An assertion for a user's own tests."""

import io
import warnings
from collections.abc import Mapping
from typing import Any

from rich.console import Console

from opgap.api import check
from opgap.artifacts.report.schema import CellReport
from opgap.artifacts.report.sections import whole_cell
from opgap.artifacts.report.wording import notes
from opgap.cli.terminal import print_blocks
from opgap.configs.backends import DEFAULT_TARGET

__all__ = ["OpgapWarning", "assert_matches"]


class OpgapWarning(UserWarning):
    """Something to know of a pass. pytest lists it after the tests."""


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
        print_blocks(Console(file=text, width=100, color_system=None), whole_cell(cell, False))
        raise AssertionError(text.getvalue().rstrip())
    for doubt in notes(cell):
        warnings.warn(f"{cell.name}: {doubt}", OpgapWarning, stacklevel=2)
    return cell
