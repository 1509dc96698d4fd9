"""Joins a Ray cluster, and refuses one that could not report back."""

import logging
import os
import socket
from collections.abc import Iterable
from typing import Any
from urllib.parse import urlsplit

from prefect.settings import get_current_settings

from opgap.configs.errors import OpgapError
from opgap.flows.prefect.loopback import is_loopback

_CONNECT_SECONDS = 10
_HOW_TO_START = "Start one with 'ray start --head', or remove 'ray' from the sweep file."


class ClusterError(OpgapError):
    """The sweep cannot run on Ray."""


def require_ray() -> Any:
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    try:
        import prefect_ray  # noqa: F401
        import ray
    except ModuleNotFoundError:
        raise ClusterError(
            "'ray' needs prefect-ray. In opgap's folder: pip install '.[ray]'"
        ) from None
    return ray


def connect(address: str) -> None:
    try:
        if address != "auto":
            # Ray itself would retry a closed port for many minutes.
            place = urlsplit(address if "://" in address else f"//{address}")
            if place.port is None:
                raise ValueError("write auto, HOST:PORT or ray://HOST:PORT")
            socket.create_connection((place.hostname, place.port), _CONNECT_SECONDS).close()
        require_ray().init(address, log_to_driver=False, logging_level=logging.ERROR)
    except (OSError, ValueError, RuntimeError, require_ray().exceptions.RayError) as error:
        raise ClusterError(
            f"No Ray cluster answers at '{address}': {error}. {_HOW_TO_START}"
        ) from None


def check_cluster(nodes: Iterable[dict[str, Any]]) -> None:
    hosts = {node["NodeManagerHostname"] for node in nodes if node["Alive"]}
    others = sorted(hosts - {socket.gethostname()})
    if others and is_loopback(urlsplit(get_current_settings().api.url or "").hostname):
        raise ClusterError(
            f"The Ray node {others[0]} cannot reach a Prefect server on this machine's loopback."
            " Set PREFECT_API_URL to a server that every node can reach."
        )
