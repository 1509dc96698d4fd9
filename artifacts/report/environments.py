"""The report's parts on the environments that lowered and ran a cell."""

from typing import Literal

from opgap.artifacts.report.parts import ReportPart

Step = Literal["export", "lowering", "runtime"]


class EnvironmentReport(ReportPart):
    """A version is None where it is not known."""

    name: str
    python: str | None = None
    executorch: str | None = None
    torch: str | None = None
    torchao: str | None = None
    build: str | None = None
    """A digest of those libraries' files, since a fork may have a release's number."""
    problem: str | None = None
    """Why its torch may not work with its ExecuTorch."""

    @property
    def versions(self) -> dict[str, str | None]:
        return self.model_dump(exclude={"name", "build", "problem"})

    def __str__(self) -> str:
        if self.executorch is None:
            return "it could not be set up"
        return f"ExecuTorch {self.executorch}, torch {self.torch}, Python {self.python}"


class Elsewhere(ReportPart):
    """Where a failing cell passes: in another environment, or in its baseline's release."""

    target: str
    run: str | None = None
    """None for the cell's own."""
    environment: EnvironmentReport
    made_by: Step | None = None
    """The step in which the two differ, if that could be found."""

    def __str__(self) -> str:
        release = f"ExecuTorch {self.environment.executorch}"
        where = f"It passes in the environment '{self.environment.name}', on {release}."
        where = f"It passed on {release}, in run {self.run}." if self.run else where
        return where + f" The {self.made_by} makes the difference." * bool(self.made_by)
