"""The real adb client and Debian's adb daemon, on the loopback of a network of their own.

Linux has no logcat, so a script prints what the runner under test has left for it.
"""

import contextlib
import importlib.util
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from tests.helpers import ROOT, RUNNER, environment, stored_values, wait_until
from tests.models import sized

pytestmark = pytest.mark.system
PORT = 15555
SERIAL = f"127.0.0.1:{PORT}"
LOGCAT = """#!/bin/sh
for word; do case $word in --pid=*) pid=${word#--pid=};; esac; done
echo '--------- beginning of main'
cat "$LOGS/$pid"
"""
# As an Android build does, it says nothing on the terminal. Much follows the latency.
ANDROID_RUNNER = f"""#!/bin/sh
{{ {RUNNER} "$@" 2>&1; seq 100; }} | sed "s|^|I/ExecuTorch($$): |" >"$LOGS/$$"
"""


def script(file, text):
    file.write_text(text)
    file.chmod(0o755)
    return str(file)


@contextlib.contextmanager
def vsock_taken():
    """adbd would also listen there, which no network namespace confines."""
    try:
        held = socket.socket(socket.AF_VSOCK)
    except OSError:
        yield []
        return
    with held:
        held.bind((socket.VMADDR_CID_ANY, PORT))
        yield [held.fileno()]


@pytest.fixture(scope="module")
def phone(tmp_path_factory):
    assert shutil.which("adbd"), "these tests need adbd, which .ci/unpack-adbd gets"
    folder = tmp_path_factory.mktemp("adb")
    scratch, server = folder / "it's $(touch pwned); été", f"localfilesystem:{folder}/server"
    scratch.mkdir()
    script(folder / "logcat", LOGCAT)
    both = f"ip link set lo up && {{ adbd & exec adb -L {server} nodaemon server; }}"
    apart = ["unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child"]
    variables = {"ADB_MDNS": 0, "ADB_EMU": 0, "ADB_USB": 0, "ADBD_PORT": PORT, "HOME": folder}
    variables |= {"LOGS": folder, "PATH": f"{folder}:{os.environ['PATH']}"}
    with vsock_taken() as held, pytest.MonkeyPatch.context() as patch:
        daemons = subprocess.Popen(
            [*apart, "--mount-proc", "sh", "-c", both], env=environment(**variables), pass_fds=held
        )
        try:
            wait_until((folder / "server").exists)
            patch.setenv("ADB_SERVER_SOCKET", server)
            connect = ["adb", "connect", SERIAL]
            wait_until(lambda: b"connected to" in subprocess.check_output(connect))
            subprocess.run(["adb", "wait-for-device"], check=True, timeout=60)
            yield SimpleNamespace(folder=folder, scratch=scratch)
        finally:
            daemons.kill()
            daemons.wait()


def on(phone, name, text, backend="xnnpack", **options):
    runner = script(phone.folder / name, text)
    device = {"adb": SERIAL, "folder": str(phone.scratch), "runner": runner}
    return {"name": name, "backend": backend, "device": device, **options}


def test_a_sweep_pushes_runs_pulls_and_reads_the_latency_from_logcat(phone, sweep):
    targets = [on(phone, "android", ANDROID_RUNNER), "xnnpack-fp32"]
    remote, local = sweep([sized.entry("scalars_in")], targets).cells
    assert (remote.verdict, remote.ran_on) == ("pass", "device"), remote.error
    assert (f"adb {SERIAL}" in remote.device, remote.latency_ms > 0) == (True, True)
    assert remote.operators.measured == remote.operators.total
    np.testing.assert_array_equal(
        *(stored_values(it.files.device, "output") for it in (remote, local))
    )
    assert [*phone.scratch.iterdir(), *phone.folder.rglob("pwned")] == []


def test_a_runner_that_aborts_is_heard_in_logcat_and_blames_no_operator_unheard(phone, sweep):
    def aborting(line):
        return f'#!/bin/sh\necho "{line}" >"$LOGS/$$"\nkill -ABRT $$\n'

    absent = {"adb": "absent", "runner": "executor_runner"}
    targets = [
        on(phone, "wrong", aborting("E/ExecuTorch(  $$): Missing operator: [0] aten::mul.out")),
        on(
            phone,
            "lacking",
            aborting("E/ExecuTorch($$): Backend XnnpackBackend is not registered."),
        ),
        on(phone, "silent", aborting("")),
        {"name": "absent", "backend": "xnnpack", "device": absent},
    ]
    run = sweep([sized.entry("scalars_in")], targets, taps="failing")
    wrong, lacking, silent, absent = run.cells
    assert "Caused by Missing operator: [0] aten::mul.out" in wrong.error.message
    assert "built without XnnpackBackend" in lacking.not_run_reason
    assert "EXECUTORCH_ENABLE_LOGGING" in silent.error.message
    # Only the backend's errors are searched for an operator.
    assert (wrong.error.whose, silent.error.whose != "backend") == ("backend", True)
    assert "device 'absent' not found" in absent.not_run_reason


def test_qualcomms_runner_gets_its_flags_and_the_sdks_libraries(phone, sweep, monkeypatch):
    wheel = Path(importlib.util.find_spec("onnxruntime_qnn").origin).parent
    libraries = phone.folder / "sdk/lib"
    names = "Htp", "HtpPrepare", "System", "HtpV73Stub"
    for name in (*(f"aarch64-android/libQnn{it}.so" for it in names), "libQnnHtpV73Skel.so"):
        file = libraries / (name if "/" in name else f"hexagon-v73/unsigned/{name}")
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(file.relative_to(libraries).parts[0])
    (libraries / "x86_64-linux-clang").symlink_to(next(wheel.rglob("libQnnHtp.so")).parent)
    monkeypatch.setenv("QNN_SDK_ROOT", str(libraries.parent))
    text = f'#!/bin/sh\nexec {sys.executable} {ROOT}/tests/system/qnn_flags.py "$@"\n'
    target = on(phone, "qnn_executor_runner", text, "qnn")
    targets = [{**target, "name": soc, "soc": soc} for soc in ("SM8550", "SM8650")]
    ran, lacking = sweep(["tests.models.shapes:tiny"], targets, taps="failing").cells
    assert (ran.verdict, ran.repeats_differ) == ("pass", False), ran.error
    assert ran.latency_ms > 0.001
    assert "needs lib/aarch64-android/libQnnHtpV75Stub.so" in lacking.not_run_reason
