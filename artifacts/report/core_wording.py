"""Words for a second opinion from Arm."""

from opgap.artifacts.report.cores import OnArm
from opgap.artifacts.report.wording import decibels, metric_text
from opgap.configs.cores import COMMON_CORE, CORES

_CORE = CORES[COMMON_CORE].title


def on_arm_text(found: OnArm) -> str:
    if found.by == "estimate":
        return f"Estimated for a {_CORE}, which adds in fp16: {_figure(found)}."
    ran = f"{_figure(found)} on an emulated {_CORE}, over {found.samples} sample(s)."
    level = "" if found.figure else f" at {_level(found.on_x86_db)}"
    return ran if found.passes else f"It passes on x86{level}, and has {ran}"


def why_unsettled(found: OnArm | None) -> str | None:
    if found is None or found.passes or found.by != "estimate":
        return None
    cause = f": {found.cause}" if found.cause else ""
    return (
        f"It passes on x86, but by an estimate it has {_figure(found)} on a phone's core{cause}."
        f" The emulator can settle that. {found.why_not_emulated}"
    )


def _figure(found: OnArm) -> str:
    if found.figure:
        return f"{found.figure[0]} {metric_text(found.figure[1])}"
    return _level(found.sqnr_db)


def _level(sqnr_db: float | None) -> str:
    return (
        "NaN or Inf"
        if sqnr_db is None
        else f"{decibels(sqnr_db)} dB".replace("exact dB", "no error")
    )
