"""The opgap command, killed outright once a worker has started on the stage given first."""

import os
import signal
import sys
import threading

import psutil

from opgap.cli.main import main
from opgap.tasks.stages.pool import POOL


def run_or_die(function, *arguments, **options):
    if not function.startswith(f"opgap.tasks.stages.{stage}."):
        return run(function, *arguments, **options)
    while True:
        job = threading.Thread(target=run, args=(function, *arguments), kwargs=options)
        job.start()
        while job.is_alive():
            # The fork server, a supervisor and its worker.
            if len(started := psutil.Process().children(recursive=True)) >= 3:
                os.write(1, f"{[process.pid for process in started]}\n".encode())
                os.kill(os.getpid(), signal.SIGKILL)
            job.join(0.005)


if __name__ == "__main__":
    stage, run = sys.argv.pop(1), POOL.run
    POOL.run = run_or_die
    main()
