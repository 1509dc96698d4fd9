"""Does the slow imports once, then forks a supervisor for each job.

Its first argument is empty, or names a module whose `import_jobs` and `lower_once` prepare it. Any
others name more to import. Its standard input is a socket on which each job arrives as a channel.
It ends when that closes.

A user's script can be its first job. That one is forked early, with only the imports that the
script begins with.
"""

import contextlib
import gc
import importlib
import os
import pkgutil
import select
import signal
import socket
import sys
import traceback
from collections.abc import Iterator
from multiprocessing.connection import Connection

from opgap.tasks.workers import worker
from opgap.tasks.workers.lifetime import die_with_parent
from opgap.tasks.workers.messages import JOB, SHARED_VARIABLE, SINGLE_THREADED, WARM_UP
from opgap.tasks.workers.resources import usable_cores
from opgap.tasks.workers.supervisor import fork_worker, supervise


def serve() -> None:
    control = socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    if shared := os.environ.pop(SHARED_VARIABLE, "").split():
        with _preparing(control), contextlib.suppress(Exception):
            for name in shared:
                importlib.import_module(name)
        _obey(control, is_prepared=False)
        if usable_cores() <= 2:
            # The script and Prefect have one each, and the next order comes once Prefect runs.
            select.select([control], [], [])
        os.environ.update(SINGLE_THREADED)
    with _preparing(control):
        worker.prepare(sys.argv[1])
        for name in sys.argv[2:]:
            # The job that needs it says what is wrong.
            with contextlib.suppress(Exception):
                pkgutil.resolve_name(name)
    while True:
        _obey(control)


def _obey(control: socket.socket, is_prepared: bool = True) -> None:
    order, channels, _, _ = socket.recv_fds(control, 1, 1)
    if order == JOB:
        _fork_supervisor(control, channels[0])
    elif order != WARM_UP:
        os._exit(0)
    elif is_prepared:
        # It is only for speed. The jobs say what is wrong.
        with _preparing(control), contextlib.suppress(Exception):
            sys.modules[sys.argv[1]].lower_once()


@contextlib.contextmanager
def _preparing(control: socket.socket) -> Iterator[None]:
    # This creates many objects and little garbage. It may also wait for a child, such as flatc.
    gc.disable()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    with die_with_parent(control.fileno()):
        yield
    gc.freeze()
    gc.enable()
    signal.signal(signal.SIGCHLD, lambda *_: _reap_supervisors())
    _reap_supervisors()


def _reap_supervisors() -> None:
    """Were SIGCHLD ignored instead, `time opgap run` would leave out all the workers."""
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def _fork_supervisor(control: socket.socket, channel: int) -> None:
    if os.fork() == 0:
        try:
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            # Until now the pool keeps its copy, since macOS would close one that is in flight.
            os.write(channel, JOB)
            # Only now, or the server's death could end the pool's wait with that byte unread.
            control.close()
            supervise(Connection(channel), fork_worker)
        except (EOFError, BrokenPipeError, FileNotFoundError):
            pass  # The job was cancelled.
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(0)
    os.close(channel)


if __name__ == "__main__":
    serve()
