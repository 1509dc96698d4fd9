"""How a stage fails, and what that says about the cell."""

from collections.abc import Callable
from typing import TypeVar

from opgap.artifacts.report.schema import Party, Stage
from opgap.artifacts.store.searches import Diagnosis
from opgap.configs.errors import OpgapError
from opgap.tasks.workers.failures import blame_for, describe
from opgap.tasks.workers.messages import Blame

ResultT = TypeVar("ResultT")
_PARTIES: dict[Blame, Party] = {
    Blame.SETTING: "model",
    Blame.OWN: "opgap",
}
_AT_WORK_IN: dict[Stage, Party] = {
    "export": "model",
    "handles": "model",
    "partition": "backend",
    "lower": "backend",
    "execute": "backend",
    "gap": "opgap",
}
RUNTIME_SAYS = "\nThe failure itself:\n"


class StageFailed(OpgapError):
    """A job raised, crashed, or was stopped."""

    def __init__(
        self,
        message: str,
        log: str | None = None,
        blame: Blame = Blame.JOB,
        diagnosis: Diagnosis | None = None,
        suspect: int | None = None,
    ) -> None:
        super().__init__(message, log, blame, diagnosis, suspect)
        self.message, self.log, self.blame, self.diagnosis = message, log, blame, diagnosis
        self.suspect = suspect
        """The handle of the operator that the backend was working on as it failed."""

    def __str__(self) -> str:
        return self.message

    @property
    def original(self) -> str:
        """The message without what a diagnosis put before it."""
        return self.message.rpartition(RUNTIME_SAYS)[2]

    @property
    def summary(self) -> str:
        return self.message.partition("\n")[0]

    @property
    def headlines(self) -> list[str]:
        """The first line of the failure itself, and that of its cause."""
        first, *rest = self.original.splitlines() or [""]
        return [first, *(line for line in rest if line.startswith("Caused by "))][:2]

    @property
    def is_environmental(self) -> bool:
        """It says nothing about the program that the job was given."""
        return self.blame not in (Blame.JOB, Blame.LIMIT, Blame.SETTING, Blame.OWN)

    @property
    def is_the_programs(self) -> bool:
        """The backend raised or died, which a smaller program may show too."""
        return self.blame is Blame.JOB

    def whose(self, stage: Stage) -> Party:
        if self.blame is Blame.JOB:
            return _AT_WORK_IN[stage]
        return _PARTIES.get(self.blame, "machine")


def as_stage_failure(error: BaseException) -> StageFailed:
    return (
        error
        if isinstance(error, StageFailed)
        else StageFailed(describe(error), None, blame_for(error))
    )


def attempt(step: Callable[[], ResultT]) -> tuple[ResultT | None, str | None]:
    """For a step that a cell can do without: its result, or else why it failed."""
    try:
        return step(), None
    except StageFailed as failure:
        if failure.is_environmental:
            raise
        return None, failure.summary
