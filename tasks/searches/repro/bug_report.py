"""The Markdown that goes with a repro script."""

import platform
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from opgap.artifacts.pages.markdown import fenced, text
from opgap.artifacts.report.schema import CellReport
from opgap.artifacts.report.wording import short_op
from opgap.artifacts.store.searches import ScriptRun
from opgap.artifacts.tables.placement import Placement
from opgap.artifacts.tables.rows import HandleRow
from opgap.configs.targets import Target
from opgap.tasks.devices.kernels import kernel_text, libraries_behind

_MOST_LINES = 25
_NOISE = re.compile(r"^[WI]\d{4} |^\[(INFO|WARNING)\b|LIBNATIVE|^INFO: |cpuinfo|option 66|^\s*$")
_FOLDERS = re.compile(r'File "(?:[^"]*/site-packages/|[^"]*/(?=[^"/]*"))')


def printed_lines(ran: ScriptRun) -> list[str]:
    """The end of what the script printed, without its noise and this machine's folders."""
    lines = [_FOLDERS.sub('File "', it) for it in ran.output.splitlines() if not _NOISE.search(it)]
    causes = [i for i, line in enumerate(lines) if line.startswith("The above exception")]
    # The first traceback ends in the cause, and the later ones only name the pass.
    return (lines[: causes[0]] if causes else lines)[-_MOST_LINES:]


@dataclass(frozen=True)
class BugReport:
    names: str
    target: Target
    limit_db: float | None
    """None for a crash."""
    origin: str
    operators: Sequence[str]
    ran: ScriptRun
    versions: Mapping[str, str]

    def __str__(self) -> str:
        target, ran, what = self.target, self.ran, "fails"
        expected = "The program lowers and runs, and its outputs are those of eager PyTorch."
        if self.limit_db is not None:
            what = "gives wrong results"
            expected = (
                f"The outputs are those of eager PyTorch, to an SQNR of {self.limit_db:g} dB or"
                " more, and exactly for integers."
            )
        versions = {**self.versions, "system": platform.platform()}
        parts = [
            f"# {text(self.names)} {what} on {target.backend} in {target.precision}",
            self.origin,
            "\n".join(f"- {it}" for it in self.operators),
            "## To reproduce",
            f"It needs torch and ExecuTorch{f', and {ran.needs}' if ran.needs else ''}.",
            "```sh\npython repro.py\n```",
            "## Expected",
            expected,
            "## Actual",
            f"Exit status {ran.status}:",
            fenced("\n".join(printed_lines(ran))),
            "## Versions",
            "\n".join(f"- {text(name)}: {text(it)}" for name, it in versions.items()),
        ]
        return "\n\n".join(parts) + "\n"


def write_bug_report(
    folder: Path,
    cell: CellReport,
    target: Target,
    operators: Sequence[HandleRow],
    placements: Mapping[int, Placement],
    ran: ScriptRun,
    versions: Mapping[str, str],
    is_confirmed: bool,
    is_private: bool,
) -> None:
    computing = [row for row in operators if row.is_compute] or operators
    origin = "Its weights and inputs are random."
    if not is_private:
        origin = f"It is cut from {text(cell.model)}, with that model's weights and tensors."
    doubt = (
        ""
        if is_confirmed
        else f"**The script did not show the fault of {cell.ran_on or 'the sweep'} here.** "
    )
    names_device = cell.device and not (is_private and cell.ran_on == "device")
    report = BugReport(
        names=" + ".join(short_op(row.op) for row in computing),
        target=target,
        limit_db=None if cell.error else cell.limit_db,
        origin=f"{doubt}`repro.py` holds {len(computing)} operator(s), and reads `tensors.pt`."
        f" {origin}",
        operators=[
            f"`{row.op}`, which returns {row.dtype} {text(row.shape)}"
            + _where(target, placements, row.debug_handle)
            for row in operators
        ],
        ran=ran,
        versions={**versions, **({"device": str(cell.device)} if names_device else {})},
    )
    (folder / "report.md").write_text(str(report), encoding="utf-8")


def _where(target: Target, placements: Mapping[int, Placement], handle: int) -> str:
    place = placements.get(handle, Placement())
    if place.cpu_ops:
        return f". It ran on {kernel_text(libraries_behind(target, placements, [handle]))}"
    return f". It ran in the delegate of {text(target.backend)}" * place.is_delegated
