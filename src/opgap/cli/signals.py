"""Ends a command in good order, and in good time, whichever signal asks for it."""

import os
import signal
import threading
from typing import NoReturn

# Kubernetes gives a process 30 s, and a user less.
_PATIENCE_SECONDS = 14.0
_KILLED = 128


class Terminated(KeyboardInterrupt):
    """Everything that cleans up after Ctrl-C does so after this too."""

    status = _KILLED + signal.SIGTERM


def stop_on_signals() -> None:
    signal.signal(signal.SIGTERM, _terminate)
    # Under nohup it is ignored, and stays so.
    if signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:
        signal.signal(signal.SIGHUP, lambda *_: signal.raise_signal(signal.SIGTERM))
    # Prefect puts in handlers of its own, so the deadline does not rest on these.
    heard, told = os.pipe()
    os.set_blocking(told, False)
    signal.set_wakeup_fd(told, warn_on_full_buffer=False)
    threading.Thread(target=_keep_the_deadline, args=[heard], daemon=True).start()


def _terminate(*_: object) -> NoReturn:
    raise Terminated


def _keep_the_deadline(heard: int) -> None:
    while os.read(heard, 1)[0] != signal.SIGTERM:
        pass
    threading.Event().wait(_PATIENCE_SECONDS)
    os._exit(Terminated.status)
