"""Each feature through each interface, on a small and a large model with one wrong operator."""

import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import httpx

import opgap
from benchmarks.measuring import HERE, OPGAP, Command, measure, print_table

_SCRIPT, _OLDER = HERE / "export_picture_model.py", HERE.parent / ".venv/older"
_TEST = """
import pytest
from benchmarks.export_picture_model import {size}
from opgap.testing import assert_matches

def test_it():
    with pytest.raises(AssertionError, match="upsample"):
        assert_matches(*{size}())
"""
_READ = "import opgap; run = opgap.open_run(); run.tensor(run.cells[0].name, 1)"
_HUNT_MINUTES = 1


def time_features(folder: Path) -> None:
    """It needs `make older`."""
    measure([[OPGAP, "setup", "arm"]])
    small, large = (dict(_times(size, folder / size)) for size in ("small", "large"))
    rows = ([name, f"{small[name]:.1f} s", f"{large[name]:.1f} s"] for name in small)
    print_table(["", "small", "large"], rows)
    hunt = OPGAP, "hunt", "--target", "xnnpack-fp32", "--minutes", str(_HUNT_MINUTES), "--seed", "0"
    hunted = measure([hunt], statuses=(0, 1), cwd=folder)
    print(f"A hunt of {_HUNT_MINUTES} minute takes {hunted.wall_s:.0f} s.")


def _times(size: str, folder: Path) -> Iterator[tuple[str, float]]:
    folder.mkdir()
    (folder / "test_model.py").write_text(_TEST.format(size=size))
    for name, command in _commands(size, folder):
        may_fail = command[0] == OPGAP and command[1] in ("check", "run", "rerun", "import")
        cost = measure([command], statuses=(0, 1) if may_fail else (0,), cwd=folder)
        if may_fail and " gap" not in cost.outputs[0]:
            sys.exit(f"'{name}' found no gap:\n{cost.outputs[0]}")
        print(f"{size}, {name}: {cost.wall_s:.1f} s", file=sys.stderr)
        yield name, cost.wall_s
    yield from _in_the_ui(f"{_SCRIPT}:{size}", folder)


def _commands(size: str, folder: Path) -> Iterator[tuple[str, Command]]:
    """Each runs before the next is asked for. One with a store of its own finds that empty."""
    model, cell = f"{_SCRIPT}:{size}", f"{size}/xnnpack-fp32"
    python, run, check = sys.executable, (OPGAP, "run", "--model", model), (OPGAP, "check")
    yield "the script alone", [python, _SCRIPT, size]
    yield "check", [*check, "--store", "checked", _SCRIPT, size]
    yield "run --program", [*run, "--program", "model.pte", "--store", "program"]
    yield "the script alone, on an older release", [_OLDER / "bin/python", _SCRIPT, size]
    yield "check --python", [*check, "--python", _OLDER, "--store", "older", _SCRIPT, size]
    yield "run --cpu cortex-a76", [*run, "--cpu", "cortex-a76", "--store", "emulated"]
    yield "run", run
    yield "run, the next night", run
    yield "show CELL", [OPGAP, "show", cell]
    yield "diff", [OPGAP, "diff"]
    yield "opgap.open_run and Run.tensor", [python, "-c", _READ]
    yield "rerun --from gap", [OPGAP, "rerun", "--from", "gap", "--cell", cell]
    yield "repro", [OPGAP, "repro", cell]
    yield "fix", [OPGAP, "fix"]
    yield "gc", [OPGAP, "gc", "--max-size", "1MB"]
    yield "run --devtools", [*run, "--devtools", "--store", "devtools"]
    files = opgap.open_run(store=folder / "devtools").cells[0].files
    recorded = map(str, (files.etrecord, files.etdump, files.debug_buffer))
    yield "import", [OPGAP, "import", "--store", "imported", *recorded]
    sweep = f"import opgap; opgap.run_sweep(models={model!r}, store='python')"
    yield "opgap.run_sweep", [python, "-c", sweep]
    pytest = python, "-m", "pytest", "-o", f"pythonpath={HERE.parent}"
    yield "assert_matches, under pytest", pytest


def _in_the_ui(model: str, folder: Path) -> Iterator[tuple[str, float]]:
    """With the requests that its Run button sends."""
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    command, start = [OPGAP, "ui", "--no-browser", "--port", str(port)], time.perf_counter()
    with (
        subprocess.Popen(
            command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
        ) as ui,
        httpx.Client(base_url=f"http://127.0.0.1:{port}/api", trust_env=False) as api,
    ):
        try:
            assert ui.stdout
            ui.stdout.readline()
            yield "opgap ui, until it is ready", time.perf_counter() - start
            deployment = api.get("/deployments/name/opgap-sweep/started by hand").json()["id"]
            start, given = time.perf_counter(), {"models": [model], "store": "ui"}
            made = api.post(
                f"/deployments/{deployment}/create_flow_run", json={"parameters": given}
            )
            while (state := api.get(f"/flow_runs/{made.json()['id']}").json()["state"])["type"] in (
                "SCHEDULED",
                "PENDING",
                "RUNNING",
            ):
                time.sleep(0.2)
            if "1 gap" not in state["message"]:
                sys.exit(f"The run from the UI ended with: {state['message']}")
            yield "a run from the UI", time.perf_counter() - start
        finally:
            ui.terminate()
