"""A user's own export script, watched as it runs."""

import json
import sys
from pathlib import Path

import pytest

import opgap
from opgap.tasks.devices.contents import read_contents
from tests.helpers import ROOT, fix, opgap_command, rerun

pytestmark = pytest.mark.system

SCRIPTS = ROOT / "tests/scripts"
INT8, WRONG_PASS, DROPPED, CLIPPED, FOUR_BITS, EXTERNAL, IN_PLACE, LATE_PASS, RAISES = (
    f"many/script{f'-{number}' * (number > 1)}" for number in range(1, 10)
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("shipped")


@pytest.fixture(scope="module")
def run(sweep, folder):
    script = {"script": str(SCRIPTS / "many.py"), "args": ["out"], "import_path": str(folder)}
    return sweep([script, "tests.models.cases:healthy"], ["portable-fp32"], search_s=600)


def lost(cell):
    return [step.name for step in cell.steps if step.lost_them]


def test_each_program_is_a_cell_with_the_scripts_bytes_and_no_other_target(run, folder):
    healthy, *own = run.cells
    assert (healthy.name, own[0].name, own[-1].name) == ("healthy/portable-fp32", INT8, RAISES)
    assert [cell.verdict for cell in own] == "pass gap gap gap pass pass gap gap error".split()  # noqa: SIM905
    for number, cell in enumerate(own[:-1], 1):
        assert Path(cell.files.program).read_bytes() == (folder / f"out/{number}.pte").read_bytes()


def test_watching_changes_no_byte(run, folder, tmp_path):
    opgap_command(SCRIPTS / "many.py", tmp_path, command=sys.executable)
    plain, watched = (
        {it.name: it.read_bytes() for it in at.iterdir()} for at in (tmp_path, folder / "out")
    )
    assert (len(plain), plain == watched) == (9, True)


def test_every_operator_is_measured_along_the_scripts_own_plan(run):
    for name in (INT8, FOUR_BITS, EXTERNAL):
        cell = run.cell(name)
        assert (cell.operators.measured, cell.operators.total, cell.taps_faithful) == (5, 5, True)
    cell = run.cell(INT8)
    assert (cell.inputs.calibration_samples, cell.limit_db, cell.partitions) == (3, 20, 8)
    assert [step.name for step in cell.steps] == ["export", "quantization", "XNNPACK"]
    twice = run.cell(FOUR_BITS)
    delegates = read_contents(Path(twice.files.program).read_bytes())["forward"].delegates
    assert (twice.partitions, twice.operators.delegated) == (len(delegates), 5)


def test_the_reference_is_the_model_before_any_quantization(run):
    graphs = {run.cell(name).fingerprint.weights for name in (INT8, FOUR_BITS, EXTERNAL)}
    assert (len(graphs), 20 < run.cell(FOUR_BITS).sqnr_db < 60) == (1, True)


@pytest.mark.parametrize(
    ("name", "graph_pass", "module"),
    [(WRONG_PASS, "CheapGates", "1"), (DROPPED, "drop_relus", "3"), (LATE_PASS, "CheapGates", "1")],
)
def test_a_wrong_pass_is_named_with_its_operator_and_the_backend_is_not(
    run, name, graph_pass, module
):
    (culprit,) = run.cell(name).culprits
    assert (culprit.cause, culprit.modules, lost(run.cell(name))) == (
        "pass",
        (module,),
        [graph_pass],
    )
    assert json.loads(culprit.model_dump_json())["pass"] == graph_pass
    assert "many.py" in culprit.source


def test_bad_calibration_is_lost_in_quantization(run):
    cell = run.cell(CLIPPED)
    assert (lost(cell), cell.culprits[0].cause) == (["quantization"], "quantization")


def test_what_cannot_be_repeated_is_said_and_the_verdict_stands(run, store):
    cell = run.cell(IN_PLACE)
    assert (cell.sqnr_db, cell.culprits) == (pytest.approx(run.cell(DROPPED).sqnr_db, abs=0.1), ())
    assert "changed in place" in cell.warnings[0]
    with pytest.raises(opgap.ConfigError, match="changed in place"):
        fix(store, run, IN_PLACE)


def test_a_lowering_that_raises_has_a_culprit_and_names_the_option(run):
    cell = run.cell(RAISES)
    assert "_check_ir_validity=False" in cell.error.message.splitlines()[0]
    assert cell.culprits[0].ops[-1] == "aten.abs.default"


def test_fix_says_what_to_change_in_the_script(run, store):
    fixed = fix(store, run, WRONG_PASS, RAISES)
    for name, line in ((WRONG_PASS, "CheapGates"), (RAISES, "(_check_ir_validity=False)")):
        cell = fixed.cell(name)
        assert (cell.verdict, cell.cure.sweep_lines) == ("pass", "")
        assert line in cell.cure.script_lines


@pytest.mark.parametrize("name", [WRONG_PASS, RAISES])
@pytest.mark.big
def test_a_repro_has_the_scripts_own_steps(run, store, name, tmp_path):
    opgap_command("repro", run.id, name, "--store", store, "--output", tmp_path)
    done = opgap_command(tmp_path / "repro.py", command=sys.executable, cwd=tmp_path)
    assert ("WRONG" if name == WRONG_PASS else "SpecViolationError") in done.stderr
    assert "opgap" not in (tmp_path / "repro.py").read_text()


def test_a_finished_program_is_checked_from_outside_with_its_external_weights(run, sweep, folder):
    (folder / "model.py").write_text(
        (SCRIPTS / "many.py").read_text().partition("print(")[0].replace("from passes", "#")
        + "def build():\n    return net(), (torch.randn(2, 32),)\n"
        + "def other():\n    return net(), (torch.ones(5, 32),)\n"
    )
    targets = [{"name": f"p{it}", "program": str(folder / f"out/{it}.pte")} for it in (1, 2, 6)]
    cells = sweep([f"{folder}/model.py:build"], targets).cells
    assert [(it.verdict, it.limit_db) for it in cells] == [("pass", 20), ("gap", 60), ("pass", 60)]
    assert (cells[1].culprits, cells[1].operators.measured) == ((), 0)
    assert "opgap check" in cells[1].warnings[0]
    (misfit,) = sweep([f"{folder}/model.py:other"], targets[:1]).cells
    assert "takes float32 [2, 32] as input 0, and the model float32 [5, 32]" in misfit.error.message


def test_a_script_that_dies_in_lowering_has_a_culprit_and_its_output_stays_off_json(
    server, tmp_path
):
    done = opgap_command(
        "check", "--json", "-m", "tests.scripts.aborts", "--json", OPGAP_STORE=tmp_path
    )
    (cell,) = json.loads(done.stdout)["cells"]
    assert (done.returncode, cell["model"], cell["target"]) == (1, "aborts", "script")
    assert "SIGABRT" in cell["error"]["message"]
    assert [(it["cause"], it["ops"]) for it in cell["culprits"]] == [
        ("crash", ["aten.tanh.default"])
    ]


def test_a_script_that_makes_no_program_says_so_and_a_rerun_runs_it_again(sweep, tmp_path):
    script, store = tmp_path / "nothing.py", tmp_path / "store"
    script.write_text("import sys\nprint('Only', *sys.argv[1:], 'torch' in sys.modules)")
    first = sweep([{"script": str(script), "args": ["a b", 2]}], [], store=store)
    assert "ended without making a program" in first.cells[0].error.message
    assert "Only a b 2 False" in first.cells[0].error.message
    script.write_text("raise ValueError('no weights')")
    assert "raised ValueError: no weights" in rerun(store).cells[0].error.message


@pytest.mark.parametrize(
    ("arguments", "said"),
    [(["gone.py"], "gone.py"), (["-m"], "needs a module"), (["--target", "x", "a.py"], "its own")],
)
def test_a_wrong_command_is_refused_before_anything_runs(arguments, said, tmp_path):
    done = opgap_command("check", *arguments, cwd=tmp_path)
    assert (done.returncode, said in done.stderr, [*tmp_path.iterdir()]) == (2, True, [])


@pytest.mark.parametrize(
    ("module", "arguments", "backend"),
    [
        ("xnnpack.aot_compiler", ["-m", "linear", "-q"], "xnnpack"),
        ("qualcomm.scripts.export_example", ["-m", "linear", "-g", "-q", "ptq"], "qnn"),
    ],
)
def test_executorchs_own_scripts_are_checked_unchanged(sweep, tmp_path, module, arguments, backend):
    script = {"module": f"executorch.examples.{module}", "args": arguments}
    (cell,) = sweep([{**script, "import_path": str(tmp_path)}], []).cells
    assert (cell.verdict, cell.options["backend"], cell.taps_faithful) == ("pass", backend, True)
    assert cell.operators.measured == cell.operators.delegated == cell.operators.total
    assert Path(cell.files.program).read_bytes() == next(tmp_path.glob("*.pte")).read_bytes()


@pytest.mark.big
def test_a_trained_script_is_compared_with_its_float_model_in_eval_mode(sweep):
    (cell,) = sweep([{"script": str(SCRIPTS / "trained.py")}], []).cells
    assert (cell.verdict, cell.warnings, cell.taps_faithful) == ("gap", (), True)
    # So far apart are the converted model and model.eval() in plain PyTorch.
    assert (cell.sqnr_db, lost(cell)) == (pytest.approx(15.1, abs=0.5), ["quantization"])
