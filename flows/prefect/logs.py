"""Keeps out of Prefect's logs what would only look like a crash."""

import logging

from prefect.exceptions import CancelledRun, FailedRun

from opgap.configs.errors import OpgapError


def leave_out_what_is_explained() -> None:
    # A deployment's process would follow every failed run with a traceback.
    for name in ("prefect.engine", "prefect.flow_runs"):
        logging.getLogger(name).addFilter(_is_unexplained)
    # With the server lost, Prefect would print every event that it cannot send, whole.
    logging.getLogger("prefect._internal.concurrency").addFilter(_is_no_lost_event)


def _is_unexplained(record: logging.LogRecord) -> bool:
    error = record.exc_info[1] if record.exc_info else None
    return not isinstance(error, CancelledRun | FailedRun | OpgapError)


def _is_no_lost_event(record: logging.LogRecord) -> bool:
    return "failed to process item" not in str(record.msg)
