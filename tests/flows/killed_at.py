"""The opgap command, killed outright once a worker has started on the stage given first."""

import os
import signal
import sys
import threading
from functools import partial

import psutil

from opgap.cli.main import main
from opgap.tasks.stages.context import RunContext


def run_or_die(context, title, function, *arguments):
    send = partial(run, context, title, function, *arguments)
    if not function.startswith(f"opgap.tasks.stages.{stage}."):
        return send()
    while True:
        job = threading.Thread(target=send)
        job.start()
        while job.is_alive():
            # The fork server, a supervisor and its worker.
            if len(started := psutil.Process().children(recursive=True)) >= 3:
                os.write(1, f"{[process.pid for process in started]}\n".encode())
                os.kill(os.getpid(), signal.SIGKILL)
            job.join(0.005)


if __name__ == "__main__":
    stage, run = sys.argv.pop(1), RunContext.send_job
    RunContext.send_job = run_or_die
    main()
