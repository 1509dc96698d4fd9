"""What `opgap check` adds to a script's own time, and what `opgap.check` costs a test."""

import sys
import time
from pathlib import Path

from benchmarks.measuring import (
    HERE,
    OPGAP,
    ROUNDS,
    Cost,
    judged,
    measure,
    median_of,
    print_table,
    require_verdicts,
)
from opgap.artifacts.report.schema import Report

_SCRIPTS = {
    "the README's": [HERE.parent / "examples/export_upscaler.py"],
    "resnet18 in int8": [HERE / "export_resnet18.py", Path("resnet18.pte")],
}
_MOST_TIMES_THE_SCRIPT = 1.4
_MOST_SECONDS = 5.0


def check_scripts(folder: Path) -> None:
    # Neither side pays for the download, or for reading the libraries from disk.
    fetch = "import timm; timm.create_model('resnet18.a1_in1k', pretrained=True)"
    measure([[sys.executable, "-c", fetch]])
    rows = []
    for name, script in _SCRIPTS.items():
        rounds = [_alone_and_checked(script, folder / f"{name} {it}") for it in range(ROUNDS)]
        alone, checked = map(median_of, zip(*rounds, strict=True))
        ratio = judged(checked.wall_s / alone.wall_s, _MOST_TIMES_THE_SCRIPT)
        rows.append([name, alone.wall_text, checked.wall_text, f"{checked.cpu_s:.0f} s", ratio])
    print_table(["script", "alone", "under opgap check", "its CPU", "ratio"], rows)


def _alone_and_checked(script: list[Path], folder: Path) -> tuple[Cost, Cost]:
    folder.mkdir()
    alone = measure([[sys.executable, *script]], cwd=folder)
    (program,) = (it.read_bytes() for it in folder.glob("*.pte"))
    checked = measure([[OPGAP, "check", "--json", *script]], statuses=(0, 1), cwd=folder)
    report = Report.model_validate_json(checked.outputs[0])
    require_verdicts(report)
    if Path(str(report.cells[0].files.program)).read_bytes() != program:
        sys.exit("The watched script made other bytes than the plain one.")
    return alone, checked


def check_live(folder: Path) -> None:
    import torch

    from opgap.testing import assert_matches

    rows = []
    for call, target in enumerate(["xnnpack-fp32", "xnnpack-fp32", "xnnpack-int8"], 1):
        # Another model each time, so that nothing is reused.
        layers = torch.nn.Linear(16, 16 * call), torch.nn.ReLU(), torch.nn.Linear(16 * call, 4)
        start = time.perf_counter()
        assert_matches(torch.nn.Sequential(*layers).eval(), torch.randn(2, 16), target=target)
        seconds = time.perf_counter() - start
        outcome = f"{'met' if seconds <= _MOST_SECONDS else 'MISSED'}: at most {_MOST_SECONDS:g} s"
        rows.append([call, target, f"{seconds:.1f} s", outcome * (call > 1)])
    print_table(["call", "target", "wall", "goal"], rows)
