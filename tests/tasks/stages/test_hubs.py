"""Hub sources, without downloads. tests/system has the pretrained ones."""

import pyarrow.parquet as pq
import pytest
import torch

from opgap.artifacts.report.schema import Report
from opgap.artifacts.report.wording import notes
from opgap.configs.loading import Request
from opgap.tasks.stages.pool import hub_libraries
from tests.helpers import ROOT, opgap_command, stored_values, write_sweep
from tests.models.hub import save_tiny_bert


def test_a_hugging_face_model_runs_on_text_with_calibration_set_apart(sweep, tmp_path):
    save_tiny_bert(tmp_path / "bert")
    (tmp_path / "test.txt").write_text("the cat sat\nthe mat\n")
    (tmp_path / "calibration.txt").write_text("the cat sat on the mat\nmat cat\non the cat\n")
    files = {"inputs": str(tmp_path / "test.txt"), "calibration": str(tmp_path / "calibration.txt")}
    run = sweep(
        [{"name": "bert", "source": f"hf:{tmp_path}/bert", **files}],
        ["xnnpack-fp16", "xnnpack-int8"],
    )
    for cell in run.cells:
        assert (cell.verdict, cell.taps_faithful, list(notes(cell))) == ("pass", True, [])
        assert cell.operators.measured == cell.operators.total
        assert (cell.inputs.samples, cell.inputs.calibration_samples) == (2, 3)
    assert pq.read_table(run.cells[0].files.inputs)["shape"].to_pylist() == [[1, 6]] * 4


def test_a_pair_of_sentences_gets_what_transformers_gives_it(sweep, tmp_path):
    from transformers import AutoModel, AutoTokenizer

    save_tiny_bert(folder := tmp_path / "bert")
    (tmp_path / "pairs.tsv").write_text("query\tpassage\nthe cat\tsat on the mat\n")
    model = {"source": f"hf:{folder}", "inputs": str(tmp_path / "pairs.tsv")}
    (cell,) = sweep([model], ["portable-fp32"], taps="failing").cells
    pair = AutoTokenizer.from_pretrained(folder)("the cat", "sat on the mat", return_tensors="pt")
    right = AutoModel.from_pretrained(folder)(**pair).last_hidden_state
    assert (cell.verdict, pair["token_type_ids"].sum()) == ("pass", 4)
    ran = torch.tensor(stored_values(cell.files.device, "output")[0])
    torch.testing.assert_close(ran, right, atol=1e-4, rtol=0)


def test_timm_and_torchvision_models_run_and_say_what_was_random(sweep):
    photos = str(ROOT / "configs/samples/photos/test")
    models = [
        {"source": "timm:test_resnet", "pretrained": False},
        {
            "source": "torchvision:squeezenet1_1",
            "pretrained": False,
            "inputs": photos,
            "max_samples": 1,
        },
        "timm:resnet188",
    ]
    from_timm, from_torchvision, misspelt = sweep(models, ["xnnpack-fp32"]).cells
    assert (from_timm.verdict, from_timm.inputs.origin) == ("pass", "random")
    assert (from_torchvision.verdict, from_torchvision.inputs.origin) == ("pass", "files")
    assert [note[:22] for note in notes(from_timm)] == [
        "The inputs were random",
        "The weights are random",
    ]
    assert "Did you mean 'resnet18'?" in misspelt.error.message


def test_the_command_imports_the_hubs_once_and_gets_the_same_model(sweep, tmp_path):
    save_tiny_bert(tmp_path / "bert")
    models = [{"name": it, "source": f"hf:{tmp_path}/bert", "pretrained": False} for it in "ab"]
    first, _ = sweep(models, ["xnnpack-fp32"], store=tmp_path / "store").cells
    file = write_sweep(tmp_path, models, ["xnnpack-fp32"])
    assert hub_libraries(Request(file=str(file)).load())
    printed = opgap_command("run", file, "--store", tmp_path / "store", "--json").stdout
    second, _ = Report.model_validate_json(printed).cells
    assert (second.fingerprint, second.stages["lower"]) == (first.fingerprint, "cached")


@pytest.mark.parametrize(
    ("models", "shared"),
    [
        (["timm:resnet18", "hf:some/bert"], set()),
        (["timm:resnet18", "timm:resnet50", "hf:some/bert"], {"timm"}),
        ([{"source": "hf:some/llama", "generate": {"prompts": __file__}}], {"transformers"}),
        (["timm:resnet18", "timm:resnet50", "tests.models.costly:with_group_norm"], set()),
    ],
)
def test_only_what_several_jobs_need_is_imported_before_them(models, shared, tmp_path):
    file = write_sweep(tmp_path, models, ["xnnpack-fp32"])
    names = hub_libraries(Request(file=str(file)).load())
    assert {name.partition(":")[0] for name in names} == shared
