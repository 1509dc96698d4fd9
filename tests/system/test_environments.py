"""opgap from outside an environment with an older ExecuTorch."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from opgap.tasks.workers import environments
from tests.helpers import OLDER, ROOT, essence, fix, opgap_command, run_plainly, write_sweep
from tests.models import sized

pytestmark = pytest.mark.system
CROPPING, POOL = f"{ROOT}/examples/upgrade.py:cropping", "tests.models.cases:pool_without_stride"
RESIZE = "tests.models.cases:fractional_resize"


@pytest.fixture(scope="module")
def crossed(sweep):
    both = {"old": str(OLDER), "new": {}}
    return sweep(
        [CROPPING, POOL, RESIZE], ["xnnpack-fp32"], environments=both, search_s=600, name="crossed"
    )


def test_check_names_the_readmes_fault_and_installs_nothing(tmp_path):
    def frozen():
        return subprocess.check_output([OLDER / "bin/python", "-m", "pip", "freeze", "--all"])

    before, examples = frozen(), shutil.copytree(ROOT / "examples", tmp_path / "examples")
    done = opgap_command("check", "--python", OLDER, "--json", "export_upscaler.py", cwd=examples)
    (cell,) = json.loads(done.stdout)["cells"]
    assert (done.returncode, cell["target"], cell["environment"]["executorch"]) == (
        1,
        "script",
        "1.4.1",
    )
    assert [(it["modules"], it["fails_alone"]) for it in cell["culprits"]] == [(["resize"], True)]
    assert frozen() == before
    assert b"pyarrow" not in before


def test_shortcuts_change_no_program_there_either(sweep, monkeypatch):
    def results():
        models = [sized.entry("sequence"), "tests.models.shapes:attending"]
        cells = sweep(models, ["xnnpack-int8"], python=str(OLDER)).cells
        assert {it.stages["lower"] for it in cells} == {"ran"}
        return [(Path(it.files.program).read_bytes(), essence(it)) for it in cells]

    quick = results()
    monkeypatch.setenv("OPGAP_SHORTCUTS", "off")
    assert quick == results()


def test_a_worker_has_the_users_packages_first_and_no_prefect(tmp_path, sweep):
    (tmp_path / "model.py").write_text(
        "import importlib.util, sys, numpy, scipy, torch, pyarrow\n"
        "def build():\n"
        "    assert all(it.__file__.startswith(sys.prefix) for it in (numpy, scipy, torch))\n"
        "    assert not pyarrow.__file__.startswith(sys.prefix)\n"
        "    assert not any(map(importlib.util.find_spec, ('prefect', 'timm')))\n"
        "    return torch.nn.Linear(2, 2).eval(), (torch.randn(1, 2),)\n"
    )
    (cell,) = sweep([f"{tmp_path}/model.py:build"], ["portable-fp32"], python=str(OLDER)).cells
    assert (cell.verdict, cell.error) == ("pass", None)


@pytest.mark.parametrize(
    ("model", "stage", "op", "step"),
    [
        ("cropping", "execute", "pad", "runtime"),
        ("pool_without_stride", "partition", "pool", "lowering"),
    ],
)
def test_a_fault_of_one_release_names_the_other_and_the_step(
    crossed, store, model, stage, op, step
):
    old, new = (crossed.cell(f"{model}/xnnpack-fp32@{it}") for it in ("old", "new"))
    assert (old.error.stage, new.verdict, op in old.culprits[0].ops[0]) == (stage, "pass", True)
    assert old.culprits[0].advice.startswith(
        f"It passes in the environment 'new', on ExecuTorch 1.6.0. The {step} makes the difference."
    )
    sides = (f"{crossed.id}/@{it}" for it in ("new", "old"))
    done = opgap_command("diff", *sides, "--fail-on", "worse", "--json", "--store", store)
    change = next(it for it in json.loads(done.stdout)["changes"] if it["model"] == model)
    assert (done.returncode, change["kinds"], change["made_by"]) == (1, ["newly_failing"], step)
    assert change["operators"][0]["handles"] == [*old.culprits[0].handles]
    assert "executorch 1.6.0 -> 1.4.1, at" in done.stderr


def test_handles_join_though_only_the_older_torch_keeps_an_idle_dropout(crossed):
    import pyarrow.parquet as pq

    for old, new in zip(crossed.cells[::2], crossed.cells[1::2], strict=True):
        tables = (
            pq.read_table(it.files.handles, columns=["debug_handle", "op", "input_handles"])
            for it in (old, new)
        )
        assert next(tables) == next(tables)
    assert [
        (it.verdict, it.culprits[0].handles, it.passes_elsewhere) for it in crossed.cells[4:]
    ] == [("gap", (4,), ())] * 2


def test_fix_and_repro_work_there(crossed, store, tmp_path):
    name = "fractional_resize/xnnpack-fp32@old"
    cured = fix(store, crossed, name).cell(name)
    assert (cured.verdict, cured.environment.executorch) == ("pass", "1.4.1")
    done = opgap_command("repro", crossed.id, name, "--store", store, "--output", tmp_path)
    assert done.stdout.startswith("Confirmed"), done.stdout + done.stderr
    assert "executorch: 1.4.1" in (tmp_path / "report.md").read_text()


def test_a_night_says_what_another_release_has_changed(tmp_path):
    for python in (sys.executable, OLDER):
        file = write_sweep(tmp_path, [POOL], ["xnnpack-fp32"])
        run = run_plainly(tmp_path / "store", sweep_file=str(file), python=str(python))
    (change,) = run.report.changes
    assert (change.made_by, "executorch (1.6.0 -> 1.4.1)" in change.differences) == (
        "lowering",
        True,
    )


def test_an_edit_that_comes_with_an_upgrade_is_not_blamed_on_it(tmp_path):
    for python, factor in ((OLDER, 2.0), (sys.executable, 1.5)):
        (tmp_path / "model.py").write_text(
            "import torch\ndef build():\n"
            f"    resize = torch.nn.Upsample(scale_factor={factor}, mode='bilinear')\n"
            "    return resize.eval(), (torch.randn(1, 2, 9, 9),)\n"
        )
        file = write_sweep(tmp_path, ["model.py:build"], ["xnnpack-fp32"])
        run = run_plainly(tmp_path / "store", sweep_file=str(file), python=str(python))
    (cell,), (change,) = run.cells, run.report.changes
    assert (cell.verdict, cell.passes_elsewhere, change.made_by) == ("gap", (), None)
    assert change.differences[0].startswith("graph")


def test_after_an_upgrade_nothing_goes_on_from_the_old_releases_program(tmp_path):
    (app := tmp_path / "app").symlink_to(OLDER)
    file = write_sweep(tmp_path, [CROPPING], ["portable-fp32"], environments={"app": str(app)})
    run = run_plainly(store := tmp_path / "store", sweep_file=str(file))
    app.unlink()
    app.symlink_to(sys.prefix)
    for command in (["repro", run.id, run.cells[0].name], ["fix", run.id]):
        done = opgap_command(*command, "--store", store, cwd=tmp_path)
        assert (done.returncode, "has changed since" in done.stderr) == (2, True)
    (cell,) = run_plainly(store, rerun=run.id, targets=["portable-fp32"]).cells
    assert (cell.verdict, cell.stages["lower"]) == ("pass", "ran")
    assert cell.fingerprint.versions["executorch"] == cell.environment.executorch == "1.6.0"


def test_a_fault_of_an_older_runtime_is_reproduced_there(sweep, store, tmp_path):
    target = {"name": "app", "backend": "portable", "device": {"environment": "old"}}
    run = sweep(
        [CROPPING], [target], environments={"old": str(OLDER)}, python=sys.executable, search_s=600
    )
    done = opgap_command("repro", run.id, "cropping/app", "--store", store, "--output", tmp_path)
    assert done.stdout.startswith("Confirmed"), done.stdout + done.stderr
    assert f"Run it: {OLDER}/bin/python" in done.stdout


def test_external_weights_and_state_work_there(sweep):
    models = [
        {"script": str(ROOT / "tests/scripts/external.py")},
        "tests.models.stateful:leaky",
    ]
    stateful, script = sweep(models, ["xnnpack-fp32"], python=str(OLDER)).cells
    assert (script.verdict, Path(script.files.program_data).exists()) == ("pass", True)
    assert (stateful.verdict, len(stateful.calls)) == ("pass", 8)


def test_what_the_release_lacks_is_not_run_and_doctor_says_so(sweep):
    (cell,) = sweep([RESIZE], ["nxp-int8"], python=str(OLDER)).cells
    assert (cell.verdict, cell.error) == ("not_run", None)
    found = json.loads(opgap_command("doctor", "--json", "--python", OLDER).stdout)
    works = {it["backend"] for it in found["backends"] if it["can_execute"]}
    assert (works, found["shortcuts"]) == ({"portable", "xnnpack"}, True)
    assert found["environment"]["executorch"] == "1.4.1"


def test_an_environment_is_made_from_packages_with_the_torch_that_fits(sweep, monkeypatch):
    def without_compiling(*arguments, run_uv=environments.run_uv):
        """To compile all of torch takes far longer than one cell loses without."""
        run_uv(*(it for it in arguments if it != "--compile-bytecode"))

    monkeypatch.setattr(environments, "run_uv", without_compiling)
    (cell,) = sweep(
        [RESIZE], ["portable-fp32"], environments={"made": {"packages": "executorch==1.6.0"}}
    ).cells
    assert (cell.name, cell.verdict) == ("fractional_resize/portable-fp32@made", "pass")
    assert cell.environment.torch.startswith("2.15.")


def test_a_plug_in_beside_opgap_works_there(sweep, plugin, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    (cell,) = sweep(["tests.models.shapes:tiny"], ["perop-fp32"], python=str(OLDER)).cells
    assert (cell.verdict, cell.error, cell.undelegated) == ("pass", None, False)


def test_a_cure_runs_where_there_is_no_opgap_and_an_older_executorch(sweep, store, tmp_path):
    source = (ROOT / "examples/export_upscaler.py").read_text()
    (script := tmp_path / "export.py").write_text(source)
    run = sweep([{"script": str(script), "import_path": str(tmp_path)}], [], search_s=300)
    (cell,) = fix(store, run).cells
    for name, text in cell.cure.script_files.items():
        (tmp_path / name).write_text(text)
    pasted = f"partitioner = XnnpackPartitioner()\n{cell.cure.script_lines}\nedge ="
    script.write_text(
        source.replace("[XnnpackPartitioner()]", "[partitioner]").replace("edge =", pasted)
    )
    done = opgap_command(script, command=OLDER / "bin/python", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert b"aten::upsample_bilinear2d" in (tmp_path / "upscaler.pte").read_bytes()
