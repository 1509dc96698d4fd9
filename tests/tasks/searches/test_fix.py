"""From a bad cell to a program that passes."""

import json
from pathlib import Path

import pytest
import torch
import yaml

import opgap
from opgap.artifacts.runs.folder import RunFolder
from opgap.artifacts.store.opening import open_store
from opgap.cli.cures import write_cures
from opgap.cli.terminal import ERRORS
from opgap.flows.commands.launch import launch_fix
from opgap.flows.scheduling.observer import Observer
from opgap.flows.scheduling.starting import Fix
from tests.helpers import eager_model, opgap_command, shipped_bytes
from tests.models import cases as models
from tests.models import shapes

MOVED = ["fractional_resize/xnnpack-fp32", "clamp_then_relu/xnnpack-fp32"]
REWRITTEN = "wrapped_index/portable-fp32"


def fix(store, run, *cells):
    return launch_fix(Fix(RunFolder.find(open_store(store), run.id), cells), Observer())


def own_script(build, cell, partitioner=None, quantizer=None, calibration=()):
    """The cell's lines in a user's own export script, and that script's outputs."""
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from executorch.backends.xnnpack.quantizer import xnnpack_quantizer
    from executorch.exir import to_edge_transform_and_lower
    from executorch.runtime import Runtime
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

    module, inputs = eager_model(build)
    scope = {**vars(xnnpack_quantizer), "XnnpackPartitioner": XnnpackPartitioner, "inputs": inputs}
    scope |= {"program": torch.export.export(module, inputs), "quantizer": quantizer}
    exec(cell.cure.script_lines, scope)
    program = scope["program"]
    if quantizer:
        prepared = prepare_pt2e(program.module(), scope["quantizer"])
        for sample in calibration:
            prepared(sample)
        program, inputs = torch.export.export(convert_pt2e(prepared), inputs), calibration[:1]
    partitioner = scope.get("partitioner", partitioner)
    edge = to_edge_transform_and_lower(program, partitioner=partitioner and [partitioner])
    method = Runtime.get().load_program(edge.to_executorch().buffer).load_method("forward")
    return [output.numpy().tobytes() for output in method.execute(list(inputs))]


@pytest.fixture(scope="module")
def fixed(cases, store):
    return opgap.Run(fix(store, cases, *MOVED, REWRITTEN))


def test_a_delegates_fault_is_cured_by_moving_one_operator(fixed):
    for name, change in zip(MOVED, ["upsample_bilinear2d", "hardtanh"], strict=True):
        cell = fixed.cell(name)
        assert (cell.verdict, cell.cure.before.verdict) == ("pass", "gap")
        assert cell.cure.before.delegated - cell.operators.delegated == 1
        assert cell.cure.changes[0].startswith(f"Keep {change} in module 3")


def test_a_portable_kernels_fault_is_cured_by_a_rewrite_that_keeps_its_handle(fixed):
    cell = fixed.cell(REWRITTEN)
    assert (cell.verdict, cell.differs_from_stock) == ("pass", True)
    assert cell.operators.measured == cell.operators.total


def test_it_is_a_run_of_its_own_in_which_other_cells_stay_as_they_were(fixed, cases):
    assert (fixed.report.parent, fixed.report.is_fix) == (cases.id, True)
    assert [cell.name for cell in fixed.cells] == [cell.name for cell in cases.cells]
    left = fixed.cell("wrapped_index/xnnpack-fp32")
    assert (left.verdict, left.cure, set(left.stages.values())) == ("gap", None, {"cached"})


def test_the_lines_give_the_same_program_in_a_users_script(fixed):
    for name in (MOVED[0], REWRITTEN):
        cell = fixed.cell(name)
        assert own_script(getattr(models, cell.model), cell) == shipped_bytes(cell)


def test_the_files_hold_the_program_and_a_target_that_passes_when_pasted(
    fixed, store, sweep, tmp_path
):
    write_cures(ERRORS, RunFolder.find(open_store(store), fixed.id), tmp_path)
    stem = tmp_path / "fractional_resize-xnnpack-fp32"
    stored = Path(fixed.cell(MOVED[0]).files.program)
    assert stem.with_suffix(".pte").read_bytes() == stored.read_bytes()
    sources = [f"tests.models.cases:{name.partition('/')[0]}" for name in MOVED]
    night = sweep(sources, yaml.safe_load(stem.with_suffix(".yaml").read_text()), name="cases")
    assert [(cell.verdict, cell.stages["lower"]) for cell in night.cells] == [
        ("pass", "cached")
    ] * 2
    assert fixed.id not in {change.baseline_run for change in night.report.changes}


def test_quantization_is_cured_with_most_weights_in_int8_and_checked_on_unseen_samples(
    sweep, store, tmp_path
):
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xnnpack

    samples = torch.randn(4, 8, 16, generator=torch.Generator().manual_seed(0))
    torch.save(samples, tmp_path / "x.pt")
    model = {"source": "tests.models.shapes:outlier", "inputs": str(tmp_path / "x.pt")}
    (cell,) = fix(store, sweep([model], ["xnnpack-int8"])).report().cells
    assert (cell.cure.before.verdict, cell.verdict) == ("gap", "pass")
    assert (len(cell.cure.unseen_samples), cell.cure.quantized_weight_share) == (2, 1.0)
    assert cell.cure.unseen_sqnr_db >= 20
    config = xnnpack.get_symmetric_quantization_config(is_per_channel=True)
    quantizer = xnnpack.XNNPACKQuantizer().set_global(config)
    outputs = own_script(shapes.outlier, cell, XnnpackPartitioner(), quantizer, list(samples))
    assert outputs == shipped_bytes(cell)


def test_a_buffer_gets_its_initial_value_and_what_has_no_cure_says_so(sweep, store):
    names = "accumulator_from_five", "frozen_by_export", "failing_to_load"
    run = sweep([f"tests.models.shapes:{name}" for name in names], ["portable-fp32"])
    buffered, *hopeless = fix(store, run).report().cells
    assert (buffered.verdict, "initialize_buffers: true" in buffered.cure.sweep_lines) == (
        "pass",
        True,
    )
    assert [(cell.verdict, cell.cure.changes) for cell in hopeless] == [("gap", ()), ("error", ())]


@pytest.mark.system
def test_the_command_cures_crashes_and_prints_the_usual_report(crashes, store, tmp_path):
    done = opgap_command("fix", crashes.id, "--store", store, "--json", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert (report["parent"], {cell["verdict"] for cell in report["cells"]}) == (
        crashes.id,
        {"pass"},
    )
    assert "Keep prelu in module 1 (handle 2) on the CPU." in done.stderr
    assert len(list(tmp_path.glob("fix-*/*.pte"))) == 2
