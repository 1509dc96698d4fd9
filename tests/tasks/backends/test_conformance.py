"""What holds of every backend, the one that a package outside opgap brings included."""

import re
import shutil
import sys
import zipfile
from dataclasses import replace
from pathlib import Path

import pytest

from benchmarks.plain_routes import environment
from opgap.artifacts.runs.folder import RunFolder
from opgap.artifacts.store.opening import open_store
from opgap.configs.backends import entry_points, find_backend, target_names, target_of
from opgap.tasks.backends.openvino.target import saturates
from opgap.tasks.searches.locate.pieces import Pieces, piece_progress
from opgap.tasks.stages.context import RunContext
from opgap.tasks.stages.work import Work
from tests.helpers import OLDER, opgap_command, plug_in, shipped_bytes
from tests.planted_weights import TARGETS
from tests.tasks.backends import stock

BACKENDS = sorted({*entry_points(), "perop"})
NEEDS = {"vulkan": "OPGAP_VULKAN_RUNTIME", "coreml": "Mac"}
pytestmark = pytest.mark.system


@pytest.fixture(scope="module")
def run(sweep, plugin):
    return sweep(["tests.tasks.backends.stock:model"], [*target_names()], name="conformance")


def cells_of(run, backend):
    cells = [cell for cell in run.cells if cell.options["backend"] == backend]
    assert len(cells) == len(find_backend(backend).precisions)
    return cells


def without_chance(program):
    """Two runs of QNN's compiler differ in the time, which follows its magic number.

    Two of Core ML's differ in their ids and in the order of each map, so it only counts bytes.
    """
    if b"CoreMLBackend" in program:
        return sorted(
            re.sub(rb"[0-9a-f]{8}(-[0-9a-f]{4}){4}[0-9a-f]{8}|\d{4}-\d\d-\d\d", b"", program)
        )
    return re.sub(rb"(?s)(?<=\xcd\xabxV).{8}", b"", program)


def is_known_gap(cell):
    """Stock int8 really is wrong there. OpenVINO's own tests pass it with 7-bit weights."""
    return cell.target == "openvino-int8" and saturates()


def test_no_description_imports_torch(plugin):
    script = (
        "import sys; from opgap.configs.backends import installed_backends;"
        "print(*installed_backends(), 'torch' in sys.modules)"
    )
    said = opgap_command("-c", script, command=sys.executable).stdout
    assert said.split() == [*BACKENDS, "False"]


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_healthy_model_passes_with_every_operator_measured(run, backend):
    for cell in cells_of(run, backend):
        assert (cell.error, cell.undelegated) == (None, not target_of(backend).delegates)
        if cell.verdict == "not_run" and backend in NEEDS:
            assert (NEEDS[backend] in cell.not_run_reason, cell.partitions) == (True, 1)
            continue
        assert (cell.taps_faithful, cell.warnings) == (True, ()), cell.name
        assert cell.operators.measured == cell.operators.total == 6
        if is_known_gap(cell):
            assert (cell.verdict, "no VNNI" in cell.culprits[0].advice) == ("gap", True)
        else:
            assert (cell.verdict, cell.limit_db < cell.sqnr_db < 200) == ("pass", True), cell.name


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_shipped_bytes_and_outputs_are_those_of_a_process_without_opgap(
    run, store, backend, tmp_path
):
    cells = cells_of(run, backend)
    names, variables = [it.target for it in cells], environment() if backend == "vgf" else {}
    done = opgap_command(stock.__file__, tmp_path, *names, command=sys.executable, **variables)
    assert done.returncode == 0, done.stderr
    for cell in cells:
        if cell.files.program:
            shipped = Path(cell.files.program).read_bytes()
        else:
            built = RunFolder.find(open_store(store), run.id).progress(run.cells.index(cell)).lower
            with zipfile.ZipFile(
                open_store(store).path(built.shipped, built.shipped.runnable)
            ) as bundle:
                shipped = b"".join(bundle.read(it) for it in bundle.namelist() if ".tflite" in it)
        ours, theirs = (
            without_chance(shipped),
            without_chance((tmp_path / cell.target).read_bytes()),
        )
        differing = sum(a != b for a, b in zip(ours, theirs, strict=True))
        # Quantized after export, its weights come in another order, which renumbers one input.
        assert (differing, bool(ours)) == (2 * cell.target.endswith("8da4w"), True), cell.name
        if backend not in stock.OUTSIDE_THE_WHEEL:
            assert shipped_bytes(cell) == [(tmp_path / f"{cell.target}.out").read_bytes()]


def test_all_that_holds_on_an_older_release_too(sweep, tmp_path):
    names = [it for it in target_names() if it.startswith(("portable", "xnnpack"))]
    run = sweep(["tests.tasks.backends.stock:model"], names, python=str(OLDER), name="older")
    done = opgap_command(stock.__file__, tmp_path, *names, command=OLDER / "bin/python")
    assert done.returncode == 0, done.stderr
    for cell in run.cells:
        assert (cell.verdict, cell.taps_faithful) == ("pass", True), cell.name
        # That release's XNNPACK takes none of it in bf16.
        assert bool(cell.warnings) == (cell.target == "xnnpack-bf16"), cell.name
        assert (cell.environment.executorch, cell.operators.measured) == ("1.4.1", 6)
        both = Path(cell.files.program).read_bytes(), (tmp_path / cell.target).read_bytes()
        differing = sum(a != b for a, b in zip(*both, strict=True))
        assert differing == 2 * cell.target.endswith("8da4w"), cell.name
        assert shipped_bytes(cell) == [(tmp_path / f"{cell.target}.out").read_bytes()]


def test_so_are_they_with_dynamic_quantization(sweep, tmp_path):
    target = {"backend": "xnnpack", "precision": "int8", "activations": "dynamic"}
    (cell,) = sweep(["tests.tasks.backends.stock:model"], [target], taps="failing").cells
    done = opgap_command(stock.__file__, tmp_path, "xnnpack-dynamic", command=sys.executable)
    assert done.returncode == 0, done.stderr
    assert Path(cell.files.program).read_bytes() == (tmp_path / "xnnpack-dynamic").read_bytes()
    assert shipped_bytes(cell) == [(tmp_path / "xnnpack-dynamic.out").read_bytes()]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.big
def test_a_script_of_its_steps_gives_the_same_verdict_without_opgap(run, store, backend, tmp_path):
    cell, folder = cells_of(run, backend)[-1], RunFolder.find(open_store(store), run.id)
    index, sweep = run.cells.index(cell), folder.header().sweep
    context = replace(RunContext.of(folder, sweep), search_seconds=600)
    work = Work(context, "gap", (sweep.cells()[index],), folder.progress(index))
    pieces = Pieces(work, 0)
    alone = replace(work, progress=piece_progress(pieces.cut_out(pieces.units())))
    ran = alone.run(
        "", "opgap.tasks.searches.repro.job:write_and_run", tmp_path, cell.limit_db, None
    )
    assert not re.search(r"(from|import) opgap", (tmp_path / "repro.py").read_text())
    if cell.verdict == "pass":
        assert (ran.status, "agrees with PyTorch" in ran.output) == (0, True), ran.output
    elif is_known_gap(cell):
        assert (ran.status, "WRONG" in ran.output) == (1, True), ran.output
    else:
        said = {"vulkan": "OPGAP_VULKAN", "coreml": "CoreMLBackend is not registered"}[backend]
        assert ((tmp_path / "model.pte").exists(), said in ran.output) == (True, True), ran.output


def test_a_planted_fault_is_the_only_culprit(sweep, monkeypatch):
    targets = []
    for name, kind in TARGETS.items():
        plug_in(monkeypatch, f"planted{name}", kind)
        targets += [{"backend": f"planted{name}", "precision": it.name} for it in kind.precisions]
    # On a CPU without VNNI, 8-bit weights would be a second fault.
    targets[-1]["weight_bits"] = 7
    for cell in sweep(["tests.tasks.backends.stock:model"], targets).cells:
        blamed = [(it.modules, it.cause) for it in cell.culprits]
        assert (cell.verdict, blamed) == ("gap", [(("side",), "backend")]), cell.name


def test_a_finished_program_is_held_to_the_precision_that_it_has(run, sweep, tmp_path):
    names = "any_vgf-fp32", "any_vgf-int8"
    done = opgap_command(stock.__file__, tmp_path, *names, command=sys.executable, **environment())
    assert done.returncode == 0, done.stderr
    files = [tmp_path / it for it in names] + [it.files.program for it in cells_of(run, "openvino")]
    targets = [
        {"name": f"p{at}", "program": shutil.copy(it, f"{tmp_path}/{at}.pte")}
        for at, it in enumerate(files)
    ]
    cells = sweep(["tests.tasks.backends.stock:model"], targets).cells
    assert [it.limit_db for it in cells] == [60, 20, 60, 20]
