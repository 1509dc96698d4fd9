"""The lines and the tables that stand between a cell's verdict and its culprits."""

from opgap.artifacts.report import call_wording, metric_wording
from opgap.artifacts.report.parts import Listing
from opgap.artifacts.report.schema import CellReport


def lines(cell: CellReport) -> list[tuple[str, str]]:
    """Each with its label."""
    return [*metric_wording.lines(cell), *call_wording.lines(cell)]


def listings(cell: CellReport, in_full: bool) -> list[Listing]:
    return [*metric_wording.listings(cell, in_full), *call_wording.listings(cell, in_full)]
