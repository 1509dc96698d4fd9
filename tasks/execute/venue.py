"""What every job that runs a program is told."""

from dataclasses import dataclass

from opgap.artifacts.results import Exported, Handled
from opgap.configs.targets import Target


@dataclass(frozen=True)
class Venue:
    target: Target
    exported: Exported
    handled: Handled
    folder: str | None
    """The job's own, on a runner's device."""
