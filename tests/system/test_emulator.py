"""ExecuTorch's Arm build under qemu, which `make emulator` installs."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import to_edge_transform_and_lower

from opgap.configs.errors import Unavailable
from opgap.tasks.devices.emulator.device import Emulator
from opgap.tasks.devices.runner_logs import RunnerFailed
from opgap.tasks.engine.compare.half.evaluation import HalfArithmetic, InHalf
from opgap.tasks.engine.execute.known_answers import first_mistake, write_questions
from opgap.tasks.graphs.gaps import measure
from opgap.tasks.graphs.program import Program
from tests.helpers import ROOT, fix, opgap_command, rerun, run_plainly, stored_values
from tests.models import half, language, sized
from tests.system.test_repro import repro

pytestmark = pytest.mark.system
INSTALLED = ROOT / ".venv/emulator/arm"
WIDE_SUM = "tests.models.cases:wide_sum"
A76 = "cortex-a76"


def on(cpu, precision="fp32", **options):
    return {"backend": "xnnpack", "precision": precision, "device": {"cpu": cpu}, **options}


def borrow_emulator(cache):
    assert INSTALLED.is_dir(), "these tests need the emulator, which 'make emulator' installs"
    (cache / "arm").mkdir(parents=True)
    for it in INSTALLED.iterdir():
        (shutil.copy if it.is_file() else os.symlink)(it, cache / "arm" / it.name)


@pytest.fixture(scope="module")
def unsettled(sweep):
    return sweep([WIDE_SUM], ["xnnpack-fp16"], name="unsettled")


@pytest.fixture(scope="module", autouse=True)
def emulator(unsettled):
    """The other tests of this process run without it."""
    borrow_emulator(cache := Path(os.environ["OPGAP_CACHE"]))
    yield
    shutil.rmtree(cache / "arm")


@pytest.fixture(scope="module")
def wide_sum(sweep):
    targets = ["xnnpack-fp16", on("cortex-a53", "fp16"), on(A76, "fp16", name="phone")]
    return sweep([WIDE_SUM], targets, search_s=300)


@pytest.fixture(scope="module")
def questions(tmp_path_factory):
    file = tmp_path_factory.mktemp("known") / "known.pte"
    return file, write_questions(file)


def test_a_long_sum_is_a_gap_on_the_a76_and_so_by_default(wide_sum):
    default, old, phone = wide_sum.cells
    assert (old.verdict, old.sqnr_db) == ("pass", pytest.approx(74.8, abs=0.2))
    assert default.on_arm.on_x86_db > 60
    for cell in (default, phone):
        assert (cell.verdict, cell.sqnr_db) == ("gap", pytest.approx(25.2, abs=0.2))
        assert (cell.ran_on, cell.cpu, cell.latency_ms) == ("emulator", A76, None)
        assert re.match(r"Cortex-A76 under qemu 1\d", cell.device)
        (culprit,) = cell.culprits
        assert (culprit.modules, culprit.half_sum, cell.taps_faithful) == (("2",), 16384, True)
        assert "long sum in fp16" in culprit.finding


def test_its_cure_passes_on_the_a76(wide_sum, store):
    default, _, phone = fix(store, wide_sum).cells
    assert (phone.verdict, phone.cpu, phone.sqnr_db > 60) == ("pass", A76, True)
    assert (default.verdict, default.on_arm.by) == ("pass", "emulator")
    assert all("in float32" in cell.cure.changes[0] for cell in (default, phone))


def test_its_repro_fails_by_itself_on_the_core(wide_sum, store, tmp_path):
    assert repro(store, wide_sum, "wide_sum/xnnpack-fp16", tmp_path).is_confirmed
    assert not re.search(r"(import|from) opgap", (tmp_path / "repro.py").read_text())
    done = subprocess.run(
        [sys.executable, "repro.py"], cwd=tmp_path, capture_output=True, text=True
    )
    assert (done.returncode, "SQNR 25." in done.stdout) == (1, True), done.stderr


def test_one_operator_is_compared_across_cores(wide_sum, store):
    words = "show", wide_sum.id, "wide_sum", "--handle", 3, "--store", store, "--json"
    targets = json.loads(opgap_command(*words).stdout)["targets"][1:]
    figures = {it["cpu"]: round(it["measured"]["local_sqnr_db"]) for it in targets}
    assert (figures[A76], figures["cortex-a53"] > 60) == (25, True)


def test_a_rerun_settles_what_the_estimate_left_open(unsettled, store):
    assert unsettled.cells[0].verdict == "not_run"
    (cell,) = rerun(store, unsettled.id).cells
    assert (cell.verdict, cell.stages["lower"]) == ("gap", "cached")


def test_a_sound_program_keeps_this_machines_figures_and_lost_values_are_named(sweep):
    models = ["tests.models.cases:healthy", "tests.models.half:wide_softmax", *half.TINY]
    healthy, *others = sweep(models, ["xnnpack-fp16"]).cells
    assert (healthy.verdict, healthy.ran_on, healthy.on_arm.by) == ("pass", "host", "emulator")
    assert healthy.latency_ms > 0
    assert [it.culprits[0].half_sum for it in others] == [0] * 4


def test_the_worst_samples_alone_do_not_fail_integer_outputs(sweep, tmp_path):
    torch.manual_seed(0)
    torch.save(torch.randn(600, 1, 2048), tmp_path / "x.pt")
    model = {"source": "tests.models.half:classes", "inputs": str(tmp_path / "x.pt")}
    (cell,) = sweep([model], ["xnnpack-fp16"], taps="failing").cells
    assert (cell.verdict, cell.on_arm.by, cell.on_arm.samples) == ("pass", "emulator", 64)
    assert (cell.on_arm.figure[0], 0.98 < cell.on_arm.figure[1] < 1) == ("agreement", True)


def test_state_methods_sizes_numbers_and_bf16_are_as_on_this_machine(sweep):
    models = [f"tests.models.stateful:{it}" for it in ("delay_line", "driven")]
    models += [sized.entry("counting"), sized.entry("scalars_in")]
    cells = sweep(models, ["xnnpack-fp32", on(A76)]).cells
    cells += sweep(["tests.models.shapes:tiny"], ["xnnpack-bf16", on("sme2", "bf16")]).cells
    for here, there in zip(cells[::2], cells[1::2], strict=True):
        assert there.ran_on == "emulator", (there.error, there.not_run_reason)
        for told in (
            lambda it: (it.verdict, it.operators, [call.verdict for call in it.calls]),
            lambda it: [(size.dims, size.verdict) for size in it.sizes],
            lambda it: [(culprit.handles, culprit.cause) for culprit in it.culprits],
            lambda it: [run.matches for run in it.free_runs],
        ):
            assert told(there) == told(here), there.name
    assert [cell.verdict for cell in cells[::2]] == ["gap", "pass", "pass", "pass", "pass"]


def test_a_language_model_generates_on_a_core(sweep, tmp_path):
    generate = {"prompts": str(tmp_path / "prompts.txt"), "tokens": 4}
    model = {"source": f"hf:{language.save_llama(tmp_path)}", "generate": generate}
    (cell,) = sweep([model], [on("sme2")]).cells
    assert (cell.verdict, cell.ran_on) == ("pass", "emulator")
    assert cell.generation.device_text == cell.generation.reference_text


def test_a_backends_own_fault_is_not_taken_for_a_sum(sweep):
    model = "tests.models.cases:fractional_resize"
    (cell,) = sweep([model], [on(A76, "fp16")], search_s=300).cells
    first = cell.culprits[0]
    assert (first.cause, first.half_sum, first.fails_alone) == ("backend", None, True)


def test_a_program_that_the_runtime_refuses_is_located(sweep):
    (cell,) = sweep(["tests.models.cases:grey_channels_last"], [on(A76)], search_s=300).cells
    assert (cell.verdict, cell.error.stage, cell.error.whose) == ("error", "execute", "backend")
    assert (cell.culprits[0].cause, cell.culprits[0].fails_alone) == ("crash", True)


def test_scripts_and_finished_programs_run_on_a_core(wide_sum, store):
    def check(name, cpu):
        return run_plainly(store, script=[str(ROOT / f"tests/scripts/{name}.py")], cpu=cpu).cells[0]

    done = opgap_command(
        "check", "--cpu", "cortex-a53", "--store", store, "--json", "tests/scripts/in_half.py"
    )
    assert (done.returncode, json.loads(done.stdout)["cells"][0]["cpu"]) == (0, "cortex-a53")
    assert check("in_half", None).culprits[0].half_sum == 8192
    for cell in (
        check("external", A76),
        check("cached_attention", A76),
    ):
        assert (cell.verdict, cell.ran_on) == ("pass", "emulator"), cell.error
    program = wide_sum.cells[0].files.program
    (cell,) = run_plainly(store, models=[WIDE_SUM], program=program, cpu=A76).cells
    assert stored_values(cell.files.outputs, "output") == stored_values(
        wide_sum.cells[2].files.outputs, "output"
    )


@pytest.mark.parametrize(
    ("cpu", "used"),
    [
        ("cortex-a53", set()),
        (A76, {"fp16", "dot"}),
        ("cortex-a710", {"fp16", "dot", "i8mm"}),
        ("sme2", {"fp16", "sme2"}),
    ],
)
def test_xnnpack_picks_each_cores_own_kernels(questions, tmp_path, cpu, used):
    """By the instructions that qemu has had to translate."""
    kinds = {
        "fp16": r"\bfmla +v\d+\.8h",
        "dot": r"\bsdot +v",
        "i8mm": r"\bsmmla +v",
        # Outer products of floats and of bytes. The disassembler may not know them.
        "sme2": r":  (80[89]|a0[89])\w{5} ",
    }
    device = Emulator(cpu)
    device.python[1:1] = "-d", "in_asm", "-D", str(tmp_path / "log")
    assert first_mistake(device, *questions) is None
    log = (tmp_path / "log").read_text()
    found = {name for name, pattern in kinds.items() if re.search(pattern, log)}
    assert found >= used if cpu == "sme2" else found == used


def test_the_estimate_is_what_the_a76_gives(tmp_path):
    layers, estimated, exact = half.layers(), {}, {}
    for name, (layer, x) in layers.items():
        program = Program(torch.export.export(layer, (x,)))
        with torch.no_grad():
            exact[name] = layer(x)
            (changed,) = InHalf(HalfArithmetic({*program.calls}), program, [x]).outputs()
        estimated[name] = measure(exact[name], changed).sqnr_db
    programs = {
        name: torch.export.export(it.half(), (x.half(),)) for name, (it, x) in layers.items()
    }
    edge = to_edge_transform_and_lower(programs, partitioner=[XnnpackPartitioner()])
    (tmp_path / "layers.pte").write_bytes(edge.to_executorch().buffer)
    session = Emulator(A76).open(tmp_path / "layers.pte")
    outputs = {name: session.call(name, [x.half()]).outputs[0] for name, (_, x) in layers.items()}
    emulated = {name: measure(exact[name], it).sqnr_db for name, it in outputs.items()}
    assert estimated == pytest.approx(emulated, abs=1.5)


class Aborts:
    """In the process that unpickles it."""

    def __reduce__(self):
        return os.abort, ()


def test_only_the_programs_own_death_starts_a_search(questions):
    with pytest.raises(RunnerFailed, match="died of SIGABRT"):
        Emulator(A76).open(questions[0]).call("fp32", [Aborts()])
    for death, message in ((signal.SIGILL, "says nothing"), (signal.SIGABRT, "emulator itself")):
        session = Emulator(A76).open(questions[0])
        session._process.send_signal(death)
        with pytest.raises(Unavailable, match=message):
            session.call("fp32", questions[1]["fp32"].inputs)


def test_a_qemu_that_computes_wrongly_judges_nothing(tmp_path):
    """Debian 12's has SME, and gets it wrong."""
    said = subprocess.check_output(["qemu-aarch64", "--version"], text=True)
    if " version 7." not in said:
        pytest.skip("this machine's qemu-aarch64 is not the one with the fault")
    borrow_emulator(tmp_path)
    done = opgap_command(
        "setup", "arm", "--qemu", "qemu-aarch64", OPGAP_CACHE=tmp_path, COLUMNS=300
    )
    assert done.returncode == 1
    assert re.search(r"cortex-a76 +right.*sme2 +not usable: a known answer", done.stdout, re.DOTALL)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OPGAP_CACHE", str(tmp_path))
        assert "qemu 7.2" in Emulator(A76).describe()
        with pytest.raises(Unavailable, match="is wrong as a core with SME2"):
            Emulator("sme2")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--qemu", "no-such-qemu"], "is no program"),
        (["--qemu", "true"], "is not qemu's user mode"),
        (["--channel", "file:///no/such/channel"], "Cannot install qemu"),
    ],
)
def test_a_set_up_that_cannot_work_says_why(tmp_path, options, message):
    done = opgap_command("setup", "arm", *options, OPGAP_CACHE=tmp_path)
    assert (message in done.stderr, "Traceback" in done.stderr) == (True, False), done.stderr
