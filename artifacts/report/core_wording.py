"""Words for a second opinion from Arm."""

from opgap.artifacts.report.cores import OnArm
from opgap.artifacts.report.wording import kl_text
from opgap.configs.cores import COMMON_CORE, CORES

_CORE = CORES[COMMON_CORE].title


def on_arm_text(found: OnArm) -> str:
    if found.by == "estimate":
        return f"Estimated for a {_CORE}, which adds in fp16: {_figure(found)}."
    ran = f"{_figure(found)} on an emulated {_CORE}, over {found.samples} sample(s)."
    return ran if found.passes else f"It passes on x86 at {_level(found.on_x86_db)}, and has {ran}"


def why_unsettled(found: OnArm | None) -> str | None:
    if found is None or found.passes or found.by != "estimate":
        return None
    cause = f": {found.cause}" if found.cause else ""
    return (
        f"It passes on x86, but by an estimate it has {_figure(found)} on a phone's core{cause}."
        f" The emulator can settle that. {found.why_not_emulated}"
    )


def _figure(found: OnArm) -> str:
    return _level(found.sqnr_db) if found.kl is None else f"a KL of {kl_text(found.kl)}"


def _level(sqnr_db: float | None) -> str:
    return "NaN or Inf" if sqnr_db is None else f"{sqnr_db:.1f} dB"
