"""How many root causes a hunt finds, and whether each script fails on its own."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.measuring import OPGAP, measure, print_table
from opgap.artifacts.hunts.findings import Finding
from opgap.artifacts.hunts.folder import Hunt

_TARGETS = (
    "portable-fp32",
    "xnnpack-fp32",
    "xnnpack-int8",
    "openvino-fp32",
    "tosa-fp32",
    "qnn-fp16",
)


def hunt_on_five_backends(folder: Path) -> None:
    _hunt(folder, _TARGETS, os.environ.get("MINUTES", "120"))


def hunt_on_xnnpack(folder: Path) -> None:
    _hunt(folder, ("xnnpack-fp32",), "10")


def _hunt(folder: Path, targets: tuple[str, ...], minutes: str) -> None:
    command = [OPGAP, "hunt", *(f"--target={it}" for it in targets), "--minutes", minutes]
    cost = measure([[*command, "--store", folder, "--json"]], statuses=(0, 1))
    hunt = Hunt.model_validate_json(cost.outputs[0])
    findings = sorted(hunt.findings, key=lambda it: (it.backend, it.kind, it.ops))
    with ThreadPoolExecutor(2) as threads:
        statuses = [*threads.map(_status_of, findings)]
    rows = (
        [it.backend, it.title, it.kind, it.pass_name or "", it.said, status]
        for it, status in zip(findings, statuses, strict=True)
    )
    print_table(["backend", "operators", "kind", "pass", "said", "exit status"], rows)
    own, several = (
        sum(it.backend == "xnnpack" for it in findings),
        sum(len(it.ops) > 1 for it in findings),
    )
    print(f"{len(findings)} causes in {cost.wall_s / 60:.0f} min, from seed {hunt.seed}.")
    print(f"XNNPACK's: {own}. With several operators: {several}.")


def _status_of(finding: Finding) -> int:
    folder = Path(finding.repro).parent
    return subprocess.run(
        [sys.executable, finding.repro], cwd=folder, capture_output=True
    ).returncode
