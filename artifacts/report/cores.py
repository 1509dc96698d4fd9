"""What an Arm core makes of a program in a 16-bit float that has passed on x86."""

from typing import Literal

from opgap.artifacts.report.parts import ReportPart


class OnArm(ReportPart):
    by: Literal["emulator", "estimate"]
    passes: bool
    sqnr_db: float | None
    figure: tuple[str, float | None] | None = None
    """With its name, where a metric, KL or agreement decides, and not SQNR."""
    samples: int
    on_x86_db: float | None
    cause: str | None = None
    """Of an estimate that does not pass, the operator with the largest error."""
    why_not_emulated: str | None = None
