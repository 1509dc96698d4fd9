"""What must not get out of opgap, or into it."""

import json
import os
import shlex
from pathlib import Path

import httpx
import pytest

import opgap
from tests.helpers import (
    OPGAP,
    RUNNER,
    free_port,
    opgap_command,
    printed,
    query,
    rerun,
    run_in_prefect,
    running,
    wait_until,
    write_sweep,
)

TOKEN = "hunter2-s3cret"
LOGGING_IN = f"""\
import pathlib, sys
print("Logging in with", sys.argv[2])
if len(sys.argv[2]) != {len(TOKEN)} or not pathlib.Path("fixed").exists():
    raise PermissionError("refused " + sys.argv[2])
import torch
from executorch.exir import to_edge
class Wraps(torch.nn.Module):
    def forward(self, x):
        return x % 3
to_edge(torch.export.export(Wraps(), (torch.arange(-9, 9),))).to_executorch()
"""
WAITING = """\
import pathlib, time
from tests.models.shapes import tiny
def build():
    started = pathlib.Path(__file__).with_name("started")
    started.touch()
    while started.exists():
        time.sleep(0.1)
    return tiny()
"""


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({}, 200),
        ({"Host": "localhost:1", "Origin": "http://localhost:1"}, 200),
        ({"Host": "elsewhere.example"}, 403),
        ({"Host": "127.0.0.1.elsewhere.example"}, 403),
        ({"Origin": "https://elsewhere.example"}, 403),
        ({"Origin": "null"}, 403),
    ],
)
def test_the_embedded_server_answers_only_this_machines_own_pages(server, headers, status):
    assert httpx.post(f"{server}/flows/count", headers=headers).status_code == status


def test_a_devices_variables_reach_its_runner_and_nothing_that_is_kept(server, tmp_path):
    # It fails once, and prints its token as it does.
    fixed, store = shlex.quote(str(tmp_path / "fixed")), tmp_path / "store"
    script = f'echo "token: $TOKEN" >&2; [ -e {fixed} -a ${{#TOKEN}} = 14 ] && exec {RUNNER} "$@"'
    device = {"runner": ["sh", "-c", script, "runner"], "env": {"TOKEN": TOKEN}}
    target = {"backend": "portable", "device": device}
    file = write_sweep(tmp_path, ["tests.models.shapes:tiny"], [target], taps="failing")
    failed = opgap.run_sweep(file, store=store)
    assert "token: ****" in failed.cells[0].error.message
    (tmp_path / "fixed").touch()
    assert rerun(store).ok
    file.unlink()
    assert "does not keep the value of TOKEN" in rerun(store, failed.id).cells[0].error.message
    flow_run = failed.report.flow_run_id
    told = [query(server, what, flow_run) for what in ("logs", "artifacts", "flow_runs")]
    assert TOKEN not in str(told)
    assert not [it for it in store.rglob("*") if it.is_file() and TOKEN.encode() in it.read_bytes()]


@pytest.mark.system
def test_a_scripts_arguments_reach_it_again_in_a_rerun_and_nothing_that_is_kept(server, tmp_path):
    (tmp_path / "export.py").write_text(LOGGING_IN)
    store, files = tmp_path / ".opgap", ["--junit", "j.xml", "--summary", "s.md"]
    failed = opgap_command("check", "--json", *files, "export.py", "--token", TOKEN, cwd=tmp_path)
    assert "refused ****" in json.loads(failed.stdout)["cells"][0]["error"]["message"]
    (tmp_path / "fixed").touch()
    again = rerun(store, by=run_in_prefect)
    assert again.cells[0].verdict == "gap"
    assert opgap_command("repro", again.id, again.cells[0].name, cwd=tmp_path).returncode == 0
    flow_runs = json.loads(failed.stdout)["flow_run_id"], again.report.flow_run_id
    kinds = "logs", "artifacts", "flow_runs", "task_runs"
    assert TOKEN not in str([query(server, what, it) for what in kinds for it in flow_runs])
    kept = [*tmp_path.rglob("*"), *Path(os.environ["PREFECT_HOME"]).glob("prefect.db*")]
    assert any(it.name == "prefect.db" for it in kept)
    assert not [it for it in kept if it.is_file() and TOKEN.encode() in it.read_bytes()]


@pytest.mark.system
def test_a_server_needs_its_password_and_a_sweep_outlives_it(tmp_path):
    (tmp_path / "waits.py").write_text(WAITING)
    file = write_sweep(tmp_path, ["waits.py:build"], ["portable-fp32"])
    own = {"PREFECT_API_URL": None, "PREFECT_HOME": tmp_path / "home"}
    own |= {"PREFECT_SERVER_API_AUTH_STRING": "a:b", "PREFECT_API_AUTH_STRING": "a:b"}
    own |= {"OPGAP_REPORT_URL": f"http://127.0.0.1:{free_port()}"}
    with running(OPGAP, "ui", "--port", 0, cwd=tmp_path, **own) as server:
        api = {"PREFECT_API_URL": printed(server, r"UI: (\S+)")[1] + "/api"}
        refused = opgap_command("run", file, cwd=tmp_path, PREFECT_API_AUTH_STRING="a:c", **api)
        assert (refused.returncode, "Set PREFECT_API_AUTH_STRING" in refused.stderr) == (1, True)
        assert "Traceback" not in refused.stderr
        with running(OPGAP, "run", file, cwd=tmp_path, PREFECT_API_AUTH_STRING="a:b", **api) as run:
            wait_until((tmp_path / "started").exists)
            recorded = httpx.post(f"{api['PREFECT_API_URL']}/flow_runs/count", auth=("a", "b"))
            server.kill()
            (tmp_path / "started").unlink()
            assert (recorded.json(), run.wait(200)) == (1, 0), "".join(run.lines)
    said, finished = "".join(run.lines), opgap.open_run(store=tmp_path / ".opgap")
    assert ("The Prefect server was lost" in said, "Traceback" in said) == (True, False)
    assert (finished.ok, Path(finished.report.html).exists()) == (True, True)
