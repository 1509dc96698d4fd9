"""The forms that a model can take."""

from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch

from tests.helpers import eager_model, plain_recipe, shipped_bytes, stock_int8
from tests.models import cases, shapes

pytestmark = pytest.mark.system

NAMES = ["arguments", "keywords", "accumulator", "branching", "rotary", "channels_last"]
TARGETS = ["xnnpack-fp32", "xnnpack-fp16", "xnnpack-int8"]


@pytest.fixture(scope="module")
def both_signs(tmp_path_factory):
    file = tmp_path_factory.mktemp("inputs") / "signs.npy"
    np.save(file, np.array([[1, 2, 0.5, 1], [-1, -2, 0.5, -1]], np.float32))
    return str(file)


@pytest.fixture(scope="module")
def run(sweep, both_signs):
    inputs = {"accumulator": both_signs, "branching": both_signs}
    models = [
        {"source": f"tests.models.shapes:{name}", "inputs": inputs.get(name)} for name in NAMES
    ]
    return sweep(models, TARGETS)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", NAMES)
def test_it_passes_with_every_operator_measured(run, name, target):
    cell = run.cell(f"{name}/{target}")
    if cell.name == "accumulator/xnnpack-int8":
        # PT2E makes the operator that writes to the input work on a copy.
        assert (cell.verdict, cell.culprits[0].cause) == ("gap", "quantization")
        assert "input 0" in cell.culprits[0].finding
        return
    assert (cell.verdict, cell.error, cell.taps_faithful) == ("pass", None, True)
    assert cell.operators.measured == cell.operators.total
    assert not any(run.gaps(cell.name)["beyond_rounding"].to_pylist())


def test_outputs_keep_the_names_that_the_model_gave_them(run):
    names = [output.name for output in run.cell("arguments/xnnpack-fp32").outputs]
    assert names == ["boxes", "extras.indices", "extras.same"]


def test_each_output_of_an_operator_has_its_own_tensor(run):
    name = "arguments/xnnpack-fp32"
    rows = [row for row in run.gaps(name).to_pylist() if "topk" in row["op"]]
    assert [(row["output_index"], row["dtype"]) for row in rows] == [(0, "float32"), (1, "int64")]
    indices = run.tensor(name, rows[0]["debug_handle"], output_index=1)
    assert np.array_equal(
        indices, run.tensor(name, rows[0]["debug_handle"], output_index=1, side="reference")
    )


def test_operators_in_both_branches_have_handles_and_figures(run):
    cell = run.cell("branching/xnnpack-fp32")
    table = pq.read_table(cell.files.handles).to_pylist()
    assert [row["debug_handle"] for row in table] == list(range(1, len(table) + 1))
    branches = {row["op"]: row["branch"].split(":")[1] for row in table if row["branch"]}
    assert (branches["aten.sin.default"], branches["aten.cos.default"]) == ("true", "false")
    local = {row["op"]: row["local_sqnr_db"] for row in run.gaps(cell.name).to_pylist()}
    assert min(local["aten.sin.default"], local["aten.cos.default"]) > 120


def test_a_fault_in_a_branch_is_blamed_and_the_other_branch_says_why_it_has_no_figures(sweep):
    run = sweep(["tests.models.shapes:wrong_in_branch"], ["portable-fp32"])
    (cell,) = run.cells
    assert [culprit.ops for culprit in cell.culprits] == [("aten.remainder.Scalar",)]
    reasons = {row["op"]: row["reason"] for row in run.gaps(cell.name).to_pylist()}
    assert reasons["aten.add.Tensor"] == "no sample takes its branch"
    assert cell.operators.measured == cell.operators.total - 1


def test_an_operator_under_no_grad_keeps_its_own_line(run):
    sources = {row["op"]: row["source"] for row in run.gaps("rotary/xnnpack-int8").to_pylist()}
    assert sources["aten.sin.default"].endswith("angle = x.float().sin()")
    assert sources["aten.linear.default"].endswith("y = self.linear(x) * angle")


def test_a_buffer_that_loses_its_initial_value_is_explained_and_the_mend_works(sweep):
    fixed = {"name": "fixed", "backend": "portable", "initialize_buffers": True}
    stock, fixed = sweep(
        ["tests.models.shapes:accumulator_from_five"], ["portable-fp32", fixed]
    ).cells
    assert "mutable buffer 'total'" in stock.culprits[0].finding
    assert fixed.verdict == "pass"


def test_a_model_in_training_mode_gets_a_warning(sweep):
    (cell,) = sweep(["tests.models.shapes:in_training"], ["portable-fp32"]).cells
    assert cell.verdict == "pass"
    assert any("training mode" in warning for warning in cell.warnings)


def test_a_pt2_runs_at_each_precision_and_at_the_sizes_that_it_allows(sweep, tmp_path):
    module, _ = eager_model(shapes.tiny)
    batch = {0: torch.export.Dim("batch", min=2, max=8)}
    program = torch.export.export(module, (torch.randn(4, 4),), dynamic_shapes=(batch,))
    torch.export.save(program, tmp_path / "saved.pt2")
    torch.save([torch.randn(3, 4), torch.randn(7, 4)], tmp_path / "sizes.pt")
    model = {"source": str(tmp_path / "saved.pt2"), "inputs": str(tmp_path / "sizes.pt")}
    run = sweep([model], TARGETS)
    assert [(cell.model, cell.verdict) for cell in run.cells] == [("saved", "pass")] * 3
    assert run.tensor("saved/xnnpack-int8", 2, sample=1).shape == (7, 4)
    assert any("cast to fp16" in warning for warning in run.cell("saved/xnnpack-fp16").warnings)


def test_a_file_can_import_its_neighbours_and_define_its_own_operators(sweep, tmp_path):
    (tmp_path / "layers.py").write_text(
        "import torch\n"
        "library = torch.library.Library('mine', 'DEF')\n"
        "library.define('twice(Tensor x) -> Tensor')\n"
        "library.impl('twice', lambda x: x * 2, 'CompositeImplicitAutograd')\n"
        "class Twice(torch.nn.Module):\n"
        "    def forward(self, x):\n"
        "        return torch.ops.mine.twice(x)\n"
    )
    (tmp_path / "my model.py").write_text(
        "import torch, layers\ndef build():\n    return layers.Twice().eval(), torch.ones(3)\n"
    )
    (cell,) = sweep([f"{tmp_path}/my model.py:build"], ["portable-fp32"]).cells
    assert (cell.model, cell.error, cell.verdict) == ("build", None, "pass")
    assert Path(cell.files.program).read_bytes()[4:6] == b"ET"


def test_python_state_does_not_leak_into_the_shipped_program(sweep):
    (cell,) = sweep(["tests.models.shapes:smoothing"], ["portable-fp32"]).cells
    expected = plain_recipe(*eager_model(shapes.smoothing), {}, "portable-fp32")
    assert (shipped_bytes(cell), cell.verdict) == ([expected[0].numpy().tobytes()] * 8, "gap")
    assert any("Python attribute" in warning for warning in cell.warnings)


def test_a_pt2_needs_neither_its_output_class_nor_to_be_float(sweep, tmp_path):
    torch.export.register_dataclass(shapes.Detections, serialized_type_name="gone.Detections")
    torch.export.save(torch.export.export(*eager_model(shapes.arguments)), tmp_path / "nested.pt2")
    (module, inputs), quantized = eager_model(cases.healthy), tmp_path / "quantized.pt2"
    torch.export.save(torch.export.export(stock_int8(module, inputs, {}), inputs), quantized)
    nested, int8 = sweep([str(tmp_path / "nested.pt2"), str(quantized)], ["xnnpack-fp32"]).cells
    assert (nested.verdict, nested.outputs[0].name) == ("pass", "boxes")
    assert (int8.verdict, int8.limit_db) == ("pass", 20)
