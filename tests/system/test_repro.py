"""Repro scripts, run where opgap cannot be imported."""

import subprocess
import sys
import sysconfig

import pytest
import torch

from opgap.artifacts.runs.folder import RunFolder
from opgap.artifacts.runs.reading import StoredRun
from opgap.artifacts.store.opening import open_store
from opgap.flows.commands.reproducing import reproduce
from tests.helpers import opgap_command, plug_in
from tests.planting import PlantedTarget

pytestmark = pytest.mark.system


def repro(store, run, cell, folder, is_private=False):
    return reproduce(
        StoredRun(RunFolder.find(open_store(store), run.id)), cell, 1, folder, is_private
    )


def test_the_command_writes_a_script_that_crashes_without_opgap(crashes, store, tmp_path):
    cell = "prelu_on_sequence/xnnpack-fp32"
    done = opgap_command("repro", crashes.id, cell, "--store", store, "--output", tmp_path / "out")
    assert (done.returncode, done.stdout.startswith("Confirmed: prelu ")) == (0, True), done.stderr
    report = (tmp_path / "out/report.md").read_text()
    assert all(part in report for part in ("non-NHWC", "executorch: 1.6", "## Expected"))
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv"], check=True)
    # The packages are borrowed from this environment, whose editable opgap is not.
    (packages,) = tmp_path.glob("venv/lib/python*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    bare, opgap = (
        subprocess.run(
            [tmp_path / "venv/bin/python", "-E", *words],
            cwd=tmp_path,
            capture_output=True,
            text=True,
        )
        for words in (["out/repro.py"], ["-c", "import opgap"])
    )
    assert "No module named 'opgap'" in opgap.stderr
    assert (bare.returncode, "non-NHWC" in bare.stderr) == (1, True)


def test_a_private_model_leaves_neither_its_tensors_nor_its_name(cases, store, tmp_path):
    cell = "fractional_resize/xnnpack-fp32"
    made = repro(store, cases, cell, tmp_path, is_private=True)
    assert (made.is_confirmed, [row.debug_handle for row in made.operators]) == (True, [4])
    ((given,),) = torch.load(tmp_path / "tensors.pt")["samples"]
    real = torch.from_numpy(cases.tensor(cell, 3, side="reference"))
    assert given.shape == real.shape
    assert not torch.isin(given, real).any()
    texts = [(tmp_path / name).read_text() for name in ("report.md", "repro.py")]
    assert not any("fractional_resize" in text or str(tmp_path) in text for text in texts)
    assert ": expected " in texts[0]
    assert "It ran in the delegate of xnnpack" in texts[0]


@pytest.mark.parametrize(
    ("model", "target"), [("ceil_mode_pool", "qnn-fp16"), ("gated_product", "nxp-int8")]
)
def test_vendors_faults_are_confirmed_with_their_own_packages(
    sweep, store, tmp_path, model, target
):
    run = sweep([f"tests.models.cases:{model}"], [target])
    made = repro(store, run, f"{model}/{target}", tmp_path)
    assert (made.is_confirmed, len(made.operators)) == (True, 1), made.ran.output


def test_a_fault_that_the_script_does_not_show_is_not_called_confirmed(
    sweep, tmp_path, monkeypatch
):
    plug_in(monkeypatch, "planted", PlantedTarget)
    target = {"backend": "planted", "modules": ["middle"]}
    run = sweep(["tests.planting:forked"], [target], store=tmp_path / "store")
    made = repro(tmp_path / "store", run, "forked/planted-fp32", tmp_path / "out")
    assert (made.is_confirmed, made.ran.status) == (False, 0)
    assert "did not show the fault" in (tmp_path / "out/report.md").read_text()


def test_a_bug_report_names_the_kernel_library(cases, store, tmp_path):
    assert repro(store, cases, "wrapped_index/portable-fp32", tmp_path).is_confirmed
    assert "It ran on ExecuTorch's portable kernel" in (tmp_path / "report.md").read_text()
