"""Lets the lower stage go on in the worker in which the partition stage has begun.

Partitioning is the first half of a lowering, and an edge program does not survive saving.
"""

from dataclasses import dataclass

from opgap.tasks.workers.pool import Job


@dataclass
class Handover:
    """A cell has one if its stages all run in this process."""

    job: Job | None = None
    takes_taps: bool = False
    """After the shipped program, the worker builds the tapped one from the same edge program."""

    @property
    def is_waiting(self) -> bool:
        return bool(self.job and self.job.is_paused)

    def close(self) -> None:
        if self.job:
            self.job.close()
