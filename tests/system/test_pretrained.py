"""The nightly sweep that ships: pretrained models, on real photos and sentences."""

from pathlib import Path

import pyarrow.parquet as pq
import pytest

import opgap
from opgap.artifacts.runs.folder import RunFolder
from opgap.artifacts.store.opening import open_store
from opgap.artifacts.tables.tensors import TensorReader
from opgap.tasks.graphs.tensors import read_sequence
from tests.helpers import ROOT, plain_recipe, shipped_bytes

pytestmark = pytest.mark.system


@pytest.fixture(scope="module")
def nightly(server, tmp_path_factory):
    return opgap.run_sweep("nightly", store=tmp_path_factory.mktemp("nightly"))


def test_every_compute_operator_is_measured_with_faithful_taps(nightly):
    assert (nightly.ok, len(nightly.cells)) == (True, 4)
    for cell in nightly.cells:
        assert cell.operators.measured == cell.operators.total > 60, cell.name
        assert cell.taps_faithful, cell.name
        assert not any(nightly.gaps(cell.name)["beyond_rounding"].to_pylist()), cell.name


def test_float_cells_have_no_culprit(nightly):
    for model in ("resnet18", "minilm"):
        cell = nightly.cell(f"{model}/xnnpack-fp32")
        assert (cell.verdict, cell.culprits) == ("pass", ())


def test_minilm_in_int8_is_blamed_on_quantizing_its_outlier_layers(nightly):
    cell = nightly.cell("minilm/xnnpack-int8")
    assert (cell.verdict, {culprit.cause for culprit in cell.culprits}) == ("gap", {"quantization"})
    worst = {module for culprit in cell.culprits[:3] for module in culprit.modules}
    assert {"encoder.layer.0.output", "encoder.layer.2.output"} <= worst


@pytest.mark.parametrize("name", ["resnet18/xnnpack-int8", "minilm/xnnpack-fp32"])
def test_the_shipped_outputs_are_those_of_the_plain_recipe(nightly, name):
    import timm
    import transformers

    cell = nightly.cell(name)

    def samples(file):
        with TensorReader(file) as reader:
            numbers = sorted(set(pq.read_table(file, columns=["sample"])["sample"].to_pylist()))
            return [(tuple(read_sequence(reader, "input", number)), {}) for number in numbers]

    if cell.model == "resnet18":
        module = timm.create_model("resnet18.a1_in1k", pretrained=True)
    else:
        module = transformers.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    folder = RunFolder.find(open_store(Path(nightly.report.html).parents[2]))
    exported = folder.progress(nightly.cells.index(cell)).export
    calibration = samples(folder.store.path(exported, "calibration.parquet"))
    outputs = plain_recipe(module.eval(), *samples(cell.files.inputs)[0], cell.target, calibration)
    assert shipped_bytes(cell) == [output.numpy().tobytes() for output in outputs]


@pytest.fixture(scope="module")
def photos():
    folder = ROOT / "configs/samples/photos"
    return {"inputs": str(folder / "test/cat.jpg"), "calibration": str(folder / "calibration")}


@pytest.mark.big
def test_resnet18_passes_on_qnn(sweep, photos):
    run = sweep([{"source": "timm:resnet18.a1_in1k", **photos}], ["qnn-8a8w"])
    for cell in run.cells:
        assert (cell.verdict, cell.ran_on, cell.taps_faithful) == ("pass", "emulator", True), (
            cell.name
        )
        assert cell.operators.measured == cell.operators.delegated == cell.operators.total == 68
        assert not any(run.gaps(cell.name)["beyond_rounding"].to_pylist()), cell.name


@pytest.mark.big
def test_every_operator_of_mobilenet_v2_is_measured_on_nxp(sweep, photos):
    # With random weights, so the verdict says nothing. That the IR follows the graph does.
    run = sweep(
        [{"source": "torchvision:mobilenet_v2", "pretrained": False, **photos}], ["nxp-int8"]
    )
    (cell,) = run.cells
    assert (cell.ran_on, cell.taps_faithful, cell.partitions) == ("ir", True, 1)
    assert cell.operators.measured == cell.operators.delegated == cell.operators.total == 151
    assert not any(run.gaps(cell.name)["beyond_rounding"].to_pylist())
