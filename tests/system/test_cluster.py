"""Two Ray nodes on loopback, with the store on a real S3 server."""

import contextlib
import json
import os
import pickle
import secrets
import shutil
import sys
import tempfile
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import httpx
import psutil
import pyarrow.parquet as pq
import pytest
from pyarrow import fs

import opgap
from opgap.artifacts.report.schema import Report
from opgap.artifacts.store.opening import open_store
from opgap.flows.prefect.report_server import report_link, serving_reports
from opgap.tasks.stages.pool import POOL
from opgap.tasks.workers.messages import Limits
from opgap.tasks.workers.resources import expected_job_bytes
from tests.helpers import (
    OPGAP,
    RUNNER,
    essence,
    free_port,
    opgap_command,
    printed,
    query,
    running,
    wait_until,
    write_sweep,
)

pytestmark = pytest.mark.system
OWN_OPERATOR = """\
import torch
library = torch.library.Library("mine", "DEF")
library.define("twice(Tensor x) -> Tensor")
library.impl("twice", lambda x: x * 2, "CompositeImplicitAutograd")
class Twice(torch.nn.Module):
    def forward(self, x):
        return torch.ops.mine.twice(x)
def build():
    return Twice().eval(), torch.ones(3)
"""


@pytest.fixture(scope="module")
def bucket(tmp_path_factory):
    assert shutil.which("minio"), "These tests need MinIO's server, minio, on PATH."
    folder, address = tmp_path_factory.mktemp("minio"), f"127.0.0.1:{free_port()}"
    quiet = {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off", "HOME": folder}
    account = {"MINIO_ROOT_USER": "tester", "MINIO_ROOT_PASSWORD": "not-a-secret"}
    with (
        running("minio", "server", folder / "data", "--address", address, **quiet, **account),
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setenv("AWS_ENDPOINT_URL", f"http://{address}")
        patch.setenv("AWS_ACCESS_KEY_ID", "tester")
        patch.setenv("AWS_SECRET_ACCESS_KEY", "not-a-secret")
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")

        def is_ready():
            with contextlib.suppress(httpx.TransportError):
                return httpx.get(f"http://{address}/minio/health/cluster").is_success

        wait_until(is_ready)
        files = fs.S3FileSystem(
            endpoint_override=f"http://{address}", region="us-east-1", allow_bucket_creation=True
        )
        files.create_dir("sweeps")
        yield files


@pytest.fixture
def cluster(bucket, monkeypatch):
    """The head's address, the second node's process, and the one that started both."""
    monkeypatch.setenv("RAY_AUTH_TOKEN", secrets.token_hex(32))
    # This keeps Ray on loopback.
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    # Short, since Ray puts Unix sockets in it.
    with tempfile.TemporaryDirectory(prefix="ray-", ignore_cleanup_errors=True) as folder:
        # Without this file, Ray probes cloud metadata addresses, even with its statistics off.
        Path(folder, "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
        script = Path(__file__).with_name("two_nodes.py")
        with running(sys.executable, script, cwd=folder, RAY_TMPDIR=folder, HOME=folder) as nodes:
            address, raylet = printed(nodes, r"ready at (\S+) with raylet (\d+)\.").groups()
            yield address, psutil.Process(int(raylet)), nodes


def fork_servers(node):
    with contextlib.suppress(psutil.Error):
        return [
            child
            for child in node.children(recursive=True)
            if "fork_server" in " ".join(child.cmdline())
        ]
    return []


def test_a_sweep_on_ray_and_s3_matches_a_local_one_and_survives_losing_a_node(
    server, cases, bucket, cluster, tmp_path
):
    address, node, nodes = cluster
    (tmp_path / "own.py").write_text(OWN_OPERATOR)
    # As a phone would be, it is only at hand where the sweep was started.
    runner = ["sh", "-c", f'[ -z "$RAY_RAYLET_PID" ] && exec {RUNNER} "$@"', "runner"]
    phone = {"name": "phone", "backend": "portable", "device": {"runner": runner}}
    models = ["own.py:build", "tests.models.cases:fractional_resize"]
    file = write_sweep(tmp_path, models, ["portable-fp32", "xnnpack-fp32", phone], ray=address)
    with running(OPGAP, "run", file, "--store", "s3://sweeps/nightly") as sweep:
        printed(sweep, "build export: ran")
        (tmp_path / "own.py").unlink()
        assert int(printed(nodes, r"(\d+) bytes are reserved")[1]) >= expected_job_bytes(0)
        printed(sweep, "lower: ran")
        wait_until(lambda: len(fork_servers(node)) >= 3)
        for process in [node, *node.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        assert sweep.wait(600) == 1
    run = opgap.open_run(store="s3://sweeps/nightly")
    verdicts = ["pass"] * 4 + ["gap", "pass"]
    assert [cell.verdict for cell in run.cells] == verdicts, "".join(sweep.lines)
    assert [essence(cell) for cell in run.cells[3:5]] == [
        essence(cases.cell(cell.name)) for cell in run.cells[3:5]
    ]
    assert {task["state_type"] for task in query(server, "task_runs", run.report.flow_run_id)} == {
        "COMPLETED"
    }
    assert "Traceback" not in "".join(sweep.lines)
    cell = run.cell("fractional_resize/xnnpack-fp32")
    assert pq.read_table(cell.files.gaps.removeprefix("s3://"), filesystem=bucket).num_rows == 5
    assert (run.tensor(cell.name, 4) == cases.tensor(cell.name, 4)).all()


def test_an_s3_store_is_reused_mended_pruned_and_its_reports_are_served(sweep, bucket, monkeypatch):
    store = "s3://sweeps/local runs"

    def run():
        (cell,) = sweep(["tests.models.shapes:heavy"], ["portable-fp32"], store=store).cells
        return cell

    program = run().files.program.removeprefix("s3://")
    assert list(run().stages.values()).count("cached") == 3
    with bucket.open_input_stream(program) as stored:
        whole = stored.read()
    assert sum(open_store(store).file_sizes().values()) < 2.5 * len(whole)
    with bucket.open_output_stream(program) as damaged:
        damaged.write(b"\0" * len(whole))
    assert "was damaged" in run().error.message
    fixed = Report.model_validate(
        json.loads(opgap_command("rerun", "--json", "--store", store).stdout)
    )
    assert (fixed.cells[0].verdict, fixed.cells[0].stages["lower"]) == ("pass", "ran")
    assert "Removed 3 run(s)" in opgap_command("gc", "--older-than", "0d", "--store", store).stdout
    assert open_store(store).names("runs") == [fixed.run]
    with bucket.open_input_stream(program) as stored:
        assert stored.read() == whole
    monkeypatch.setenv("OPGAP_REPORT_URL", f"http://127.0.0.1:{free_port()}")
    with serving_reports(open_store(store), pytest.fail):
        assert fixed.run in httpx.get(report_link(fixed)).text


def test_a_fork_and_its_parent_each_read_their_own_file(bucket):
    store = open_store("s3://sweeps/forked")
    for name in "ab":
        store.write(name, name.encode())
    job = "tests.tasks.workers.jobs:read_beside_a_fork"
    reply, _ = POOL.run(job, (store, "ab"), Limits(120, None))
    (own, own_ports), (forked, forked_ports) = pickle.loads(reply.result)
    assert (own, forked) == ({b"a"}, {b"b"})
    assert forked_ports - own_ports


def test_gc_and_the_start_of_a_run_take_turns_on_s3(bucket):
    store, order = open_store("s3://sweeps/locked"), []
    # What a killed process leaves behind holds nobody up.
    store.write("locks/dead/lease", b"2020-01-01T00:00:00+00:00")

    def take_a_turn(name):
        with open_store("s3://sweeps/locked").locked():
            order.append(name)
            store.write("note", name.encode())
            order.append(store.read("note").decode())

    threads = [threading.Thread(target=take_a_turn, args=[name]) for name in "abc"]
    with store.locked():
        for thread in threads:
            thread.start()
        threads[0].join(1.5)
        assert order == []
    for thread in threads:
        thread.join(60)
    assert (sorted(order[::2]), order[1::2]) == ([*"abc"], order[::2])


@pytest.mark.parametrize("status", [429, 500, 503, "hangs up", "stalls"])
def test_s3_is_asked_again_when_it_is_busy_hangs_up_or_stalls(bucket, monkeypatch, status):
    real, asked = os.environ["AWS_ENDPOINT_URL"], []
    open_store("s3://sweeps/busy").write("note", b"kept")

    class Busy(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.command)
            if len(asked) > 3:
                answer = httpx.request(self.command, real + self.path, headers=dict(self.headers))
                self.send_response_only(answer.status_code)
                for header in answer.headers.items():
                    self.send_header(*header)
                self.end_headers()
                self.wfile.write(answer.content)
            elif isinstance(status, int):
                self.send_error(status)
            elif status == "stalls" and len(asked) == 1:
                # Until the client gives up.
                self.rfile.read()

        do_HEAD = do_GET  # noqa: N815

    with HTTPServer(("127.0.0.1", 0), Busy) as proxy:
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{proxy.server_port}")
        try:
            assert open_store("s3://sweeps/busy").read("note") == b"kept"
        finally:
            proxy.shutdown()


def test_a_missing_bucket_or_cluster_is_named(server, bucket, tmp_path):
    result = opgap_command("run", "demo", "--store", "s3://absent/x")
    assert (result.returncode, "Check that the bucket exists" in result.stderr) == (1, True)
    file = write_sweep(
        tmp_path, ["tests.models.shapes:tiny"], ["portable-fp32"], ray=f"127.0.0.1:{free_port()}"
    )
    result = opgap_command("run", file, cwd=tmp_path)
    assert (result.returncode, "No Ray cluster answers" in result.stderr) == (1, True)
    assert "Traceback" not in result.stderr


def test_a_hunt_runs_on_ray_and_s3(server, bucket, cluster, tmp_path):
    file = write_sweep(tmp_path, [], ["portable-fp32"], ray=cluster[0])
    options = "--minutes", 0.001, "--seed", 1, "--store", "s3://sweeps/hunt", "--json"
    done = opgap_command("hunt", file, *options)
    result = json.loads(done.stdout)
    assert (result["targets"][0]["lowerings"] > 0, result["warnings"]) == (True, [])
    assert "portable" in bucket.open_input_file(result["support_table"][5:]).read().decode()
