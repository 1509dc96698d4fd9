"""Serves the history and the reports on loopback, as a browser follows no link to a file."""

import contextlib
import os
import re
import threading
from collections.abc import Callable, Iterator
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any
from urllib.parse import parse_qs, urlencode, urlsplit
from uuid import UUID

from prefect.client.orchestration import SyncPrefectClient, get_client
from prefect.exceptions import PrefectException

from opgap.artifacts.history.summaries import read_summaries
from opgap.artifacts.pages.history import HISTORY_PAGE, render_history
from opgap.artifacts.report.schema import Report
from opgap.artifacts.runs.folder import HTML_REPORT, RUN_ID, RUNS
from opgap.artifacts.store.local import Store
from opgap.artifacts.store.opening import open_store
from opgap.configs.errors import OpgapError
from opgap.flows.prefect.loopback import is_loopback

_DEFAULT_URL = "http://127.0.0.1:4210"
_STAND_BY_SECONDS = 1.0
_REPORT_PATH = re.compile(rf".*/({RUNS}/{RUN_ID.pattern}/{re.escape(HTML_REPORT)})")


def base_url() -> str:
    """Where the store is found in a browser."""
    return (os.environ.get("OPGAP_REPORT_URL") or _DEFAULT_URL).rstrip("/")


def report_link(report: Report) -> str:
    return f"{base_url()}/{RUNS}/{report.run}/{HTML_REPORT}?flow_run={report.flow_run_id}"


def history_link(report: Report | None = None) -> str:
    return f"{base_url()}/{HISTORY_PAGE}{f'?flow_run={report.flow_run_id}' if report else ''}"


@contextlib.contextmanager
def serving_reports(store: Store, warn: Callable[[str], None]) -> Iterator[None]:
    """Does nothing if the reports are published on another host."""
    place, has_ended = urlsplit(base_url()), threading.Event()
    if not is_loopback(place.hostname):
        yield
        return

    def try_to_serve() -> OSError | None:
        try:
            server = ThreadingHTTPServer((str(place.hostname), place.port or 80), handler)
        except OSError as error:
            return error
        threading.Thread(target=server.serve_forever, daemon=True).start()
        stack.enter_context(server)
        stack.callback(server.shutdown)
        return None

    def stand_by() -> None:
        """Another opgap serves the reports of every store, but only until it is stopped."""
        while not has_ended.wait(_STAND_BY_SECONDS) and try_to_serve():
            pass

    with contextlib.ExitStack() as stack:
        handler = _handler(store, stack.enter_context(get_client(sync_client=True)))
        # Runs of an earlier release have no summary yet.
        threading.Thread(target=read_summaries, args=[store], daemon=True).start()
        if error := try_to_serve():
            warn(
                f"Cannot serve reports at {base_url()} for now: {error.strerror}. Unless another"
                " opgap does, set OPGAP_REPORT_URL to a free port."
            )
            threading.Thread(target=stand_by, daemon=True).start()
        try:
            yield
        finally:
            has_ended.set()


def _handler(default_store: Store, client: SyncPrefectClient) -> type[BaseHTTPRequestHandler]:
    def store_of(flow_run: str) -> Store:
        """The UI lists runs of every store, and a flow run's parameters say which is its own."""
        with contextlib.suppress(KeyError, ValueError, PrefectException, OpgapError):
            return open_store(client.read_flow_run(UUID(flow_run)).parameters["store"])
        return default_store

    def page_at(path: str, flow_run: str) -> bytes | None:
        store = store_of(flow_run)
        if path.rpartition("/")[2] in ("", HISTORY_PAGE) and f"/{RUNS}/" not in path:
            return render_history(store, f"?{urlencode({'flow_run': flow_run})}" * bool(flow_run))
        wanted = _REPORT_PATH.fullmatch(path)
        return wanted and (store.read(wanted[1]) or default_store.read(wanted[1]))

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            # Another site could point its own name at this address, and read the reports.
            if not is_loopback(urlsplit(f"//{self.headers.get('Host', '')}").hostname):
                self.send_error(HTTPStatus.FORBIDDEN)
                return
            url = urlsplit(self.path)
            if not (page := page_at(url.path, parse_qs(url.query).get("flow_run", [""])[0])):
                self.send_error(
                    HTTPStatus.NOT_FOUND, explain="No such report. 'opgap gc' may have removed it"
                )
                return
            self.send_response(HTTPStatus.OK)
            self.send_header("Content-Type", "text/html; charset=utf-8")
            self.send_header("Content-Length", str(len(page)))
            self.end_headers()
            self.wfile.write(page)

        def log_message(self, format: str, *args: Any) -> None:
            pass

    return Handler
