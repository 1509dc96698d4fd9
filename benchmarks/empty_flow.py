"""The least that records a night of `comparison.yaml`: a server, and tasks that do nothing."""

import gc
import os

# Export and handles for each of two models, and four more stages for each of four cells.
_TASKS = 2 * 2 + 4 * 4

if __name__ == "__main__":
    gc.disable()
    from prefect import flow, task

    from opgap.flows.prefect.server import prefect_server

    @task
    def stage() -> None:
        pass

    @flow
    def empty_night() -> None:
        for _ in range(_TASKS):
            stage()

    with prefect_server():
        empty_night()
    os._exit(0)
