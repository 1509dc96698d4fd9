"""Does the slow imports once, then forks a supervisor for each job.

Its standard input is a socket on which each job arrives as a channel. It ends when that closes.
"""

import gc
import os
import signal
import socket
import traceback
from multiprocessing.connection import Connection

from opgap.tasks.lifetime import die_with_parent
from opgap.tasks.workers.supervisor import supervise


def serve() -> None:
    control = socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    with die_with_parent(control.fileno()):
        # Imports create many objects and little garbage.
        gc.disable()
        from opgap.tasks.workers.warm_up import warm_up

        warm_up()
    gc.freeze()
    gc.enable()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while channels := socket.recv_fds(control, 1, 1)[1]:
        if os.fork() == 0:
            try:
                control.close()
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                supervise(Connection(channels[0]))
            except (EOFError, BrokenPipeError):
                pass  # The job was cancelled.
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(0)
        os.close(channels[0])


if __name__ == "__main__":
    serve()
    os._exit(0)
