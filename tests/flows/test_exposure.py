"""What must not get out of opgap, or into it."""

import shlex

import httpx
import pytest

import opgap
from tests.flows.test_rerun import rerun
from tests.helpers import RUNNER, opgap_command, query, write_sweep

TOKEN = "hunter2-s3cret"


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
    mended, store = shlex.quote(str(tmp_path / "mended")), tmp_path / "store"
    script = f'echo "token: $TOKEN" >&2; [ -e {mended} -a ${{#TOKEN}} = 14 ] && exec {RUNNER} "$@"'
    device = {"runner": ["sh", "-c", script, "runner"], "env": {"TOKEN": TOKEN}}
    target = {"backend": "portable", "device": device}
    file = write_sweep(tmp_path, ["tests.models.shapes:tiny"], [target], taps="failing")
    failed = opgap.run_sweep(file, store=store)
    assert "token: ****" in failed.cells[0].error.message
    (tmp_path / "mended").touch()
    assert rerun(store).ok
    file.unlink()
    assert "does not keep the value of TOKEN" in rerun(store, failed.id).cells[0].error.message
    flow_run = failed.report.flow_run_id
    told = [query(server, what, flow_run) for what in ("logs", "artifacts", "flow_runs")]
    assert TOKEN not in str(told)
    assert not [it for it in store.rglob("*") if it.is_file() and TOKEN.encode() in it.read_bytes()]


@pytest.mark.system
def test_a_server_that_needs_a_password_says_where_to_give_it(tmp_path):
    own = {"PREFECT_API_URL": None, "PREFECT_HOME": tmp_path / "home"}
    done = opgap_command(
        "ui", "--port", 0, cwd=tmp_path, PREFECT_SERVER_API_AUTH_STRING="a:b", **own
    )
    assert (done.returncode, "Set PREFECT_API_AUTH_STRING" in done.stderr) == (1, True), done.stderr
    assert "Traceback" not in done.stderr
