"""Runs commands, and prints tables of what they took."""

import contextlib
import os
import resource
import subprocess
import sys
import threading
import time
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

import psutil

from opgap.artifacts.report.schema import Report

OPGAP = str(Path(sys.executable).parent / "opgap")
HERE = Path(__file__).parent
Command = Sequence[str | Path]
ROUNDS = int(os.environ.get("ROUNDS", 3))


@dataclass(frozen=True)
class Cost:
    wall_s: float
    cpu_s: float
    peak_mb: int
    """Of all the processes together, with each shared page counted once. Sampled every second."""
    outputs: list[str]
    every_wall_s: Sequence[float] = ()

    @property
    def wall_text(self) -> str:
        return f"{self.wall_s:.1f} s ({', '.join(f'{it:.1f}' for it in self.every_wall_s)})"


def median_of(costs: Sequence[Cost]) -> Cost:
    """The run whose wall time is in the middle."""
    middle = sorted(costs, key=lambda it: it.wall_s)[len(costs) // 2]
    return replace(middle, every_wall_s=[it.wall_s for it in costs])


def measure(
    commands: Sequence[Command],
    at_once: int = 1,
    statuses: Sequence[int] = (0,),
    cwd: Path = HERE.parent,
) -> Cost:
    def run(command: Command) -> str:
        ended = subprocess.run(command, capture_output=True, text=True, cwd=cwd)
        if ended.returncode not in statuses:
            sys.exit(f"{' '.join(map(str, command))} failed:\n{ended.stderr[-3000:]}")
        return ended.stdout

    def watch() -> None:
        while not done.wait(1):
            totals.append(sum(map(_proportional_bytes, psutil.Process().children(recursive=True))))

    totals, done = [0], threading.Event()
    threading.Thread(target=watch, daemon=True).start()
    start, cpu_before = time.perf_counter(), _children_cpu_seconds()
    with ThreadPoolExecutor(at_once) as threads:
        outputs = list(threads.map(run, commands))
    wall_s = time.perf_counter() - start
    done.set()
    return Cost(wall_s, _children_cpu_seconds() - cpu_before, max(totals) >> 20, outputs)


def opgap_at(commit: str, folder: Path) -> Command:
    """The command of an earlier commit, which is checked out in that folder."""
    subprocess.run(["git", "clone", "--quiet", HERE.parent, folder], check=True)
    subprocess.run(["git", "-C", folder, "checkout", "--quiet", commit], check=True)
    subprocess.run([sys.executable, "-m", "compileall", "-q", folder], check=True)
    return "env", f"PYTHONPATH={folder / 'src'}", sys.executable, "-P", "-m", "opgap"


def measure_sweep(*arguments: str | Path) -> tuple[Cost, Report]:
    """`opgap run`. A gap is a result, but a cell without a verdict would spoil the figures."""
    cost = measure([[OPGAP, "run", *arguments, "--json"]], statuses=(0, 1))
    report = Report.model_validate_json(cost.outputs[0])
    require_verdicts(report)
    return cost, report


def require_verdicts(report: Report) -> None:
    for cell in report.cells:
        if cell.verdict not in ("pass", "gap"):
            sys.exit(f"{cell.name} is {cell.verdict}: {cell.error and cell.error.message}")


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """In Markdown."""
    for row in (headings, ["---"] * len(headings), *rows):
        print(f"| {' | '.join(map(str, row))} |")
    print(flush=True)


def judged(ratio: float, most: float) -> str:
    return f"{ratio:.2f} × ({'met' if ratio <= most else 'MISSED'}: at most {most:g})"


def _children_cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def _proportional_bytes(process: psutil.Process) -> int:
    with contextlib.suppress(psutil.Error):
        return int(process.memory_full_info().pss)
    return 0
