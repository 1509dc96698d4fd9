"""An assertion for a user's own tests."""

import io
import warnings
from collections.abc import Mapping
from typing import Any

from rich.console import Console

from opgap.api import check
from opgap.artifacts.report.schema import CellReport
from opgap.artifacts.report.wording import notes
from opgap.cli.summary import print_cell
from opgap.configs.backends import DEFAULT_TARGET

__all__ = ["OpgapWarning", "assert_matches"]
_MOST_CULPRITS = 3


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
    doubts = [*notes(cell)]
    if cell.verdict != "pass":
        text = io.StringIO()
        print_cell(Console(file=text, width=100, color_system=None), cell, _MOST_CULPRITS)
        lines = [text.getvalue().rstrip(), *(f"  Warning: {it}" for it in doubts)]
        raise AssertionError("\n".join(lines))
    for doubt in doubts:
        warnings.warn(f"{cell.name}: {doubt}", OpgapWarning, stacklevel=2)
    return cell
