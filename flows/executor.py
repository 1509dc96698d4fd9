"""Where a run's tasks are carried out."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

from opgap.tasks.stages.context import RunContext
from opgap.tasks.stages.driver import Task
from opgap.tasks.stages.work import Work, outcome_of


class Executor:
    """In threads of this process, with no server. Prefect's executors wrap each task."""

    is_local = True

    def __init__(self, capacity: int) -> None:
        self.capacity, self._threads = capacity, ThreadPoolExecutor(capacity)

    def submit(self, task: Task, work: Work, after: Any = None) -> Any:
        """Returns a future. `after` is that of the cell's task before."""
        return self._threads.submit(outcome_of, task.function, work)

    def outcome(self, future: Any) -> object:
        """Waits for what the task returns or raises."""
        return future.exception() or future.result()

    def beside_tasks(self, context: RunContext) -> RunContext:
        """For jobs that are no task of their own."""
        return context
