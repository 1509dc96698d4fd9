"""What `opgap check` adds to a script's own time, and what `opgap.check` costs a test."""

import sys
import time
from pathlib import Path

from benchmarks.measuring import HERE, OPGAP, judged, measure, print_table, require_verdicts
from opgap.artifacts.report.schema import Report

_SCRIPT = HERE / "export_resnet18.py"
_MOST_TIMES_THE_SCRIPT = 2.5
_MOST_SECONDS = 5.0


def check_script(folder: Path) -> None:
    # Neither side pays for the download, or for reading the libraries from disk.
    measure(
        [
            [
                sys.executable,
                "-c",
                "import timm; timm.create_model('resnet18.a1_in1k', pretrained=True)",
            ]
        ]
    )
    plain = measure([[sys.executable, _SCRIPT, folder / "plain.pte"]])
    rows = [["the script alone", f"{plain.wall_s:.0f} s", "1", ""]]
    for name in ("first", "second"):
        options = "--json", "--store", folder / name
        cost = measure([[OPGAP, "check", *options, _SCRIPT, folder / "x.pte"]], statuses=(0, 1))
        report = Report.model_validate_json(cost.outputs[0])
        require_verdicts(report)
        (cell,) = report.cells
        if Path(str(cell.files.program)).read_bytes() != (folder / "plain.pte").read_bytes():
            sys.exit("The watched script made other bytes than the plain one.")
        ratio = judged(cost.wall_s / plain.wall_s, _MOST_TIMES_THE_SCRIPT)
        measured = f"{cell.operators.measured} of {cell.operators.total}"
        rows.append(
            [
                f"{name} check, empty store",
                f"{cost.wall_s:.0f} s",
                ratio,
                measured,
            ]
        )
    print_table(["run", "wall", "against the script", "operators measured"], rows)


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
