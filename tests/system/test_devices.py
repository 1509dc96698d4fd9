"""Runner devices: opgap's own runner behind a real sshd."""

import contextlib
import getpass
import os
import shutil
import socket
import subprocess
import threading
from pathlib import Path
from types import SimpleNamespace

import httpx
import numpy as np
import pytest

from tests.helpers import RUNNER, free_port, running, stored_values, wait_until
from tests.models import sized

pytestmark = pytest.mark.system


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class Cable:
    """Forwards connections to a port, and can cut those that are open."""

    def __init__(self, port):
        self._listener, self._port, self._ends = socket.create_server(("127.0.0.1", 0)), port, []
        self.port = self._listener.getsockname()[1]
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self):
        for end in list(self._ends):
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def _accept(self):
        while True:
            near, far = (
                self._listener.accept()[0],
                socket.create_connection(("127.0.0.1", self._port)),
            )
            self._ends += [near, far]
            for pair in ((near, far), (far, near)):
                threading.Thread(target=self._copy, args=pair, daemon=True).start()

    @staticmethod
    def _copy(source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)


@pytest.fixture(scope="module")
def board(tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("sshd"), free_port()
    for key in ("host", "user"):
        subprocess.run(["ssh-keygen", "-qt", "ed25519", "-N", "", "-f", folder / key], check=True)
    (folder / "sshd_config").write_text(
        f"ListenAddress 127.0.0.1:{port}\nHostKey {folder}/host\nPidFile none\nStrictModes no\n"
        f"AuthorizedKeysFile {folder}/user.pub\nPasswordAuthentication no\nUsePAM no\n"
        f"SetEnv HOME={folder}\n"
    )
    (folder / "ssh_config").write_text(
        f"IdentityFile {folder}/user\nIdentitiesOnly yes\nUserKnownHostsFile {folder}/known\n"
        "StrictHostKeyChecking accept-new\nLogLevel ERROR\nKexAlgorithms curve25519-sha256\n"
    )
    if os.geteuid() == 0:
        Path("/run/sshd").mkdir(exist_ok=True)
    scratch = folder / "it's $(touch pwned); été"
    scratch.mkdir()
    (scratch / "theirs.txt").write_text("keep")
    sshd = shutil.which("sshd", path=f"{os.environ['PATH']}:/usr/sbin")
    assert sshd, "these tests need sshd"
    with running(sshd, "-De", "-f", folder / "sshd_config") as process:
        wait_until(lambda: is_listening(port))
        cable = Cable(port)
        device = {
            "ssh": f"{getpass.getuser()}@127.0.0.1",
            "port": cable.port,
            "ssh_config": str(folder / "ssh_config"),
            "folder": str(scratch),
        }
        yield SimpleNamespace(device=device, cable=cable, scratch=scratch, home=folder)
        process.terminate()


def on(board, runner, name="board", **fields):
    return {
        "name": name,
        "backend": "xnnpack",
        "device": {**board.device, "runner": runner, **fields},
    }


def test_a_sweep_over_ssh_survives_a_dropped_connection(board, sweep, server):
    started, log = board.home / "started", board.home / "calls"
    # The first call waits for the cut. The log shows whether two jobs ever overlap.
    script = f'echo "$PWD" >>{log}; [ -e {started} ] || {{ touch {started}; exec sleep 600; }}'
    runner = ["sh", "-c", f'{script}; exec {RUNNER} "$@"', "runner"]
    threading.Thread(
        target=lambda: wait_until(started.exists, 300) and board.cable.cut(), daemon=True
    ).start()
    models = [sized.entry("counting", sizes=[7]), sized.entry("accumulating")]
    run = sweep(models, [on(board, runner), "xnnpack-fp32"], in_prefect=True)
    for remote, local in (run.cells[:2], run.cells[2:]):
        assert (remote.verdict, remote.ran_on) == ("pass", "device"), remote.error
        assert "ssh 127.0.0.1" in remote.device
        assert (remote.operators.measured, remote.repeats_differ) == (remote.operators.total, False)
        assert remote.latency_ms > 0
        there, here = (stored_values(cell.files.device, "output") for cell in (remote, local))
        for theirs, ours in zip(there, here, strict=True):
            np.testing.assert_allclose(theirs, ours, atol=1e-6)
    assert [size.dims["n"] for size in run.cells[0].sizes] == [3, 7]
    folders = log.read_text().splitlines()
    assert folders[0] == folders[1]
    assert folders == sorted(folders, key=folders.index)
    # For each model: the shipped program, the tapped one, and the timing.
    assert len(set(folders)) == 6
    assert [path.name for path in board.scratch.iterdir()] == ["theirs.txt"]
    assert not list(board.home.rglob("pwned"))
    limit = httpx.get(
        f"{server}/v2/concurrency_limits/opgap-device-ssh-127.0.0.1-{board.cable.port}"
    )
    assert (limit.json()["limit"], limit.json()["active_slots"]) == (1, 0)


def test_what_goes_wrong_on_a_device_is_named_and_not_retried(board, sweep):
    calls = board.home / "short calls"
    short = f'echo >>"{calls}"; printf abc >out/output-0.bin'
    targets = [
        on(board, ["sh", "-c", short], "short"),
        on(board, ["sh", "-c", "sleep 600"], "stuck", timeout_s=2),
        on(board, "/no/such/runner", "missing"),
        on(board, RUNNER, "unplugged", port=free_port()),
    ]
    short, stuck, missing, unplugged = sweep([sized.entry("scalars_in")], targets).cells
    assert "wrote 3 bytes for output 0, which has 32 bytes" in short.error.message
    assert calls.read_text() == "\n"
    assert "stopped after 2 s" in stuck.error.message
    assert (missing.verdict, unplugged.verdict) == ("not_run", "not_run")
    assert "'runner'" in missing.not_run_reason
    assert "Connection refused" in unplugged.not_run_reason
    assert [path.name for path in board.scratch.iterdir()] == ["theirs.txt"]
