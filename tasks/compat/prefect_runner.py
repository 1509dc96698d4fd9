"""What opgap needs of Prefect that has no public name."""

from collections.abc import Awaitable, Callable
from typing import Any


def take_runs_from(runner: Any, due: Callable[[], Awaitable[list[Any]]]) -> None:
    """A runner takes all runs of a deployment or none, and only of one that it has applied."""
    runner._scheduled_run_poller._get_scheduled_flow_runs = due
