"""Cures that change the weights, on the real backends."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml

from opgap.artifacts.runs.folder import RunFolder
from opgap.artifacts.store.opening import open_store
from opgap.cli.cures import write_cures
from opgap.cli.terminal import RESULTS
from opgap.tasks.searches.cure.attempts import Attempts
from opgap.tasks.searches.cure.changes import Move
from opgap.tasks.searches.cure.search import CureSearch
from tests.helpers import ROOT, fix, run_plainly, shipped_bytes, stock_runtime, write_sweep
from tests.models import language, uneven
from tests.tasks.searches.fixing import own_script

pytestmark = pytest.mark.system


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    file = tmp_path_factory.mktemp("pictures") / "x.pt"
    torch.save(torch.randn(32, 1, 3, 12, 12, generator=torch.Generator().manual_seed(0)), file)
    return {"source": "tests.models.uneven:separable", "inputs": str(file)}


@pytest.fixture(scope="module")
def equalized(sweep, store, pictures):
    one_scale = {"backend": "tosa", "precision": "int8", "per_channel": False}
    return fix(store, sweep([pictures], ["xnnpack-int8", one_scale, "nxp-int8"]))


def test_uneven_channels_pass_in_eight_bits_inside_the_delegate(equalized):
    for cell in equalized.cells:
        assert (cell.cure.before.verdict, cell.verdict) == ("gap", "pass")
        uses = {it["use"] for it in cell.options["overrides"]}
        assert "weights" in uses
        assert not uses & {"float", "dynamic", "16a8w", "fp16"}
        assert (cell.operators.delegated, cell.cure.quantized_weight_share) == (
            cell.operators.total,
            1,
        )
        assert cell.cure.unseen_samples == tuple(range(1, 32, 2))


def test_rescaled_operators_are_measured_in_the_float_models_terms(equalized):
    rows = [
        it
        for it in equalized.gaps(equalized.cells[0].name).to_pylist()
        if it["status"] == "measured"
    ]
    assert len(rows) >= 3
    assert all(it["accumulated_sqnr_db"] > 20 and not it["beyond_rounding"] for it in rows), rows


def test_the_file_gives_the_same_program_in_a_script_and_in_a_sweep(
    equalized, store, pictures, tmp_path
):
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xnnpack

    cell, samples = equalized.cells[0], [(it,) for it in torch.load(pictures["inputs"])]
    config = xnnpack.get_symmetric_quantization_config(is_per_channel=True)
    given = XnnpackPartitioner(), xnnpack.XNNPACKQuantizer().set_global(config), samples[::2]
    assert own_script(uneven.separable, cell, *given, samples[0]) == shipped_bytes(cell)

    write_cures(RESULTS, RunFolder.find(open_store(store), equalized.id), tmp_path)
    file = write_sweep(tmp_path, [pictures], yaml.safe_load(cell.cure.sweep_lines))
    (night,) = run_plainly(tmp_path / "store", sweep_file=str(file)).cells
    assert Path(night.files.program).read_bytes() == Path(cell.files.program).read_bytes()
    (tmp_path / cell.cure.weights_file).write_bytes(b"")
    (broken,) = run_plainly(tmp_path / "store", sweep_file=str(file)).cells
    assert (broken.error.whose, "is no file of weights" in broken.error.message) == ("model", True)


def test_a_language_model_writes_its_own_calibration_and_loses_less_at_one_size(
    sweep, store, tmp_path
):
    generate = {"prompts": str(tmp_path / "prompts.txt"), "tokens": 12}
    model = {"source": f"hf:{language.save_llama(tmp_path)}", "generate": generate}
    (tmp_path / "prompts.txt").write_text("a b c d e\nz y x\nq r\nk l m")
    nearest = sweep([model], [{"backend": "xnnpack", "precision": "8da4w", "embedding": "int8"}])
    (before,) = nearest.cells
    fixed = fix(store, nearest, max_bytes=before.program_bytes - 1)
    (cell,) = fixed.cells
    assert cell.generation.kl < 0.7 * before.generation.kl
    assert (cell.cure.unseen_samples, "share one table" in cell.cure.notes[0]) == ((1, 3), True)
    assert "quantize_layers(" in cell.cure.script_lines
    (log,) = Path(store, "runs", fixed.id, "logs").glob("*simulation*")
    assert "could not write" not in log.read_text()


def test_a_script_in_four_bits_keeps_them_and_passes_with_its_lines_pasted(store, tmp_path):
    torch.manual_seed(0)
    torch.save(torch.randn(16, 16, 8) @ torch.randn(8, 256), tmp_path / "x.pt")
    script, inputs = ROOT / "tests/scripts/four_bits.py", [str(tmp_path / "x.pt")]
    checked = run_plainly(store, script=[str(script)], inputs=inputs)
    fixed = fix(store, checked)
    (before,), (cell,) = checked.cells, fixed.cells
    assert (before.verdict, cell.verdict) == ("gap", "pass")
    assert cell.program_bytes <= 1.01 * before.program_bytes
    write_cures(RESULTS, RunFolder.find(open_store(store), fixed.id), tmp_path)
    *start, quantizing, export, lower = script.read_text().splitlines()
    assert quantizing.startswith("ao.quantize_")
    saving = f'open("own.pte", "wb").write({lower}.buffer)'
    lines = "\n".join([*start, "model.eval()", cell.cure.script_lines, export, saving])
    subprocess.run([sys.executable, "-c", lines], cwd=tmp_path, check=True)
    method = stock_runtime().load_program(tmp_path / "own.pte").load_method("forward")
    (output,) = method.execute([torch.load(inputs[0])[0].clone()])
    assert [output.numpy().tobytes()] == shipped_bytes(cell)


def test_a_stopped_search_leaves_its_best_program(sweep, store, tmp_path, monkeypatch):
    run = sweep(["tests.models.cases:clamp_then_relu"], ["xnnpack-fp32"])

    def stop_and_lower(self):
        self._attempts.make((Move("decomposed", ()),))

    def lower(self, moves, *arguments, usual=Attempts.lower):
        if moves == (Move("decomposed", ()),):
            raise KeyboardInterrupt
        return usual(self, moves, *arguments)

    # Ctrl-C comes in the lowering after the first that passes.
    monkeypatch.setattr(CureSearch, "_undo_spare_moves", stop_and_lower)
    monkeypatch.setattr(Attempts, "lower", lower)
    assert fix(store, run).cells[0].cure is None
    write_cures(RESULTS, RunFolder.all(open_store(store))[-1], tmp_path)
    (program,) = tmp_path.glob("*.best-attempt.pte")
    assert "partitioner" in program.with_suffix(".py").read_text()
    (cell,) = sweep(["tests.models.cases:clamp_then_relu"], [{"program": str(program)}]).cells
    assert cell.verdict == "pass"
