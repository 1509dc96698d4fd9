"""What opgap needs of Prefect that has no public name."""

from collections.abc import Awaitable, Callable, Collection
from typing import Any


def take_runs_from(runner: Any, due: Callable[[], Awaitable[list[Any]]]) -> None:
    """A runner takes all runs of a deployment or none, and only of one that it has applied."""
    runner._scheduled_run_poller._get_scheduled_flow_runs = due


def ask_only_for(deployment: Any, names: Collection[str]) -> None:
    """The UI's form shows the deployment's schema, which is made from the flow's signature."""
    schema = deployment._parameter_openapi_schema
    schema.properties = {name: it for name, it in schema.properties.items() if name in names}
