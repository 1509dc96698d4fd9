"""A sweep of 300 cells whose processes are killed, with `opgap gc` beside it."""

import contextlib
import random
import re
import subprocess
import sys
import threading
import time
from collections import Counter
from pathlib import Path
from typing import Any

import psutil
import yaml

import opgap
from benchmarks.measuring import HERE, OPGAP, measure_sweep, print_table
from opgap.artifacts.report.schema import Report

_MODELS = 30
_KILLS = ["worker"] * 20 + ["flow"] * 6 + ["server"] * 4
# Several limits for each program, so that cells race for its entries, and some are gaps.
_TARGETS = [
    {"name": f"{backend}-{precision} at {limit}", "backend": backend, "precision": precision}
    | {"min_sqnr_db": limit}
    for backend, precision, limits in (
        ("portable", "fp32", (20, 40, 60)),
        ("xnnpack", "fp32", (20, 40, 60)),
        ("xnnpack", "int8", (10, 15, 20, 90)),
    )
    for limit in limits
]
_FINISHED = re.compile(r"%\] (.+ \w+): (?:ran|cached)")
_OF_THE_OCCASION = {"stages", "seconds", "peak_mb", "latency_ms", "timing", "files"}
_GC_PAUSE_SECONDS = 10


def soak(folder: Path) -> None:
    file, store = _write_sweep(folder), folder / "disturbed"
    cost, calm = measure_sweep(file, "--store", folder / "calm")
    start, night = time.perf_counter(), _Night(store, stages=_MODELS * (2 + 4 * len(_TARGETS)))
    collector = threading.Thread(target=night.collect_garbage)
    collector.start()
    try:
        night.go_on("run", file)
        while night.was_killed:
            night.go_on("rerun")
        night.go_on("rerun")
    finally:
        night.has_ended.set()
        collector.join()
    run = opgap.open_run(store=store)
    pairs = zip(_essence(calm), _essence(run.report), strict=True)
    different = [one["model"] + "/" + one["target"] for one, other in pairs if one != other]
    twice = [stage for stage, count in night.finished.items() if count > 1]
    paths = (it for cell in run.cells for it in cell.files.model_dump().values() if it)
    lost = [it for it in paths if not Path(it).exists()]
    rows = [
        ("cells", dict(Counter(cell.verdict for cell in run.cells))),
        ("killed", dict(night.killed)),
        ("runs of gc, by exit status", dict(night.collections)),
        ("cells that differ from the undisturbed run's", len(different)),
        ("finished stages", len(night.finished)),
        ("of those, run twice", len(twice)),
        ("files of the report that are missing", len(lost)),
        ("wall", f"{time.perf_counter() - start:.0f} s; undisturbed {cost.wall_s:.0f} s"),
    ]
    print_table(["", ""], rows)
    if different or twice or lost or {*night.collections} != {0}:
        sys.exit(f"The soak failed: {different} {twice} {lost}")


class _Night:
    """Each kill is due after a number of finished stages."""

    def __init__(self, store: Path, stages: int) -> None:
        self._store, self._random = store, random.Random(0)
        moments = sorted(self._random.sample(range(5, stages - 20), len(_KILLS)))
        self._due = [*zip(moments, self._random.sample(_KILLS, len(_KILLS)), strict=True)]
        self.finished, self.killed = Counter[str](), Counter[str]()
        self.collections = Counter[int]()
        self.was_killed, self.has_ended = False, threading.Event()

    def go_on(self, *arguments: str | Path) -> None:
        command = [OPGAP, *arguments, "--store", self._store]
        pipes: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        with subprocess.Popen(command, text=True, cwd=HERE.parent, **pipes) as process:
            said = []
            for line in process.stdout or ():
                said.append(line)
                self.finished.update(_FINISHED.findall(line))
                if self._due and self._due[0][0] <= len(self.finished):
                    self._kill(process.pid)
        self.was_killed = process.returncode < 0
        if not self.was_killed and (process.returncode > 1 or "Traceback" in "".join(said)):
            sys.exit("".join(said[-50:]))

    def collect_garbage(self) -> None:
        command = [OPGAP, "gc", "--older-than", "0d", "--store", str(self._store)]
        while not self.has_ended.wait(_GC_PAUSE_SECONDS):
            if (self._store / "runs").exists():
                self.collections[subprocess.run(command, stdout=subprocess.DEVNULL).returncode] += 1

    def _kill(self, flow: int) -> None:
        """If there is no such process just now, the kill stays due."""
        time.sleep(self._random.random() / 2)
        with contextlib.suppress(psutil.Error):
            if victims := _processes(psutil.Process(flow), self._due[0][1]):
                self._random.choice(victims).kill()
                self.killed[self._due.pop(0)[1]] += 1


def _processes(flow: psutil.Process, kind: str) -> list[psutil.Process]:
    if flow.status() == psutil.STATUS_ZOMBIE:
        return []
    if kind == "flow":
        return [flow]
    module = "server_process" if kind == "server" else "fork_server"
    started = [it for it in flow.children() if module in " ".join(it.cmdline())]
    if kind == "server":
        return started
    return [it for parent in started for guard in parent.children() for it in guard.children()]


def _write_sweep(folder: Path) -> Path:
    lines = (f"def wide_{it}(): return chain(4, {200 + it})" for it in range(_MODELS))
    (folder / "soak.py").write_text("\n".join(["from benchmarks.models import chain", *lines]))
    models = [
        {"source": f"soak.py:wide_{it}", "import_path": str(HERE.parent)} for it in range(_MODELS)
    ]
    file = folder / "soak.yaml"
    file.write_text(yaml.safe_dump({"models": models, "targets": _TARGETS}))
    return file


def _essence(report: Report) -> list[dict[str, Any]]:
    return [cell.model_dump(mode="json", exclude=_OF_THE_OCCASION) for cell in report.cells]
