"""Samples from the user's own function."""

import pytest
import torch

from opgap.configs.errors import ConfigError
from opgap.configs.loading import Request
from opgap.configs.models import ModelConfig
from opgap.tasks.engine.inputs.reading import read_samples
from opgap.tasks.engine.model.boxes import found_boxes
from opgap.tasks.engine.model.errors import InputError
from opgap.tasks.engine.model.loaded import LoadedModel
from opgap.tasks.engine.model.signature import Signature

X, Y = torch.arange(20.0).reshape(5, 4), [0, 1, 2, 1, 0]
START = f"""import torch
from torch.utils.data import DataLoader, TensorDataset
X, Y = torch.arange(20.0).reshape(5, 4), torch.tensor({Y})
def samples():
    return """


def read(folder, expression, batch, metric="accuracy"):
    (folder / "data.py").write_text(START + expression)
    given = {"source": "timm:any", "inputs": "data.py:samples", "metrics": [metric]}
    model = Request(folder=folder).validated(ModelConfig, given)
    loaded = LoadedModel(torch.nn.Linear(4, 3), (torch.zeros(batch, 4),))
    batches = [*read_samples(model.inputs, model, loaded, Signature(loaded, model), [], True)]
    rows = torch.cat([tensors[0][: len(items)] for tensors, items in batches])
    return rows, [it.label for _, items in batches for it in items]


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize(
    "expression",
    [
        "TensorDataset(X, Y)",
        "DataLoader(TensorDataset(X, Y), batch_size=3)",
        "((x.numpy(), int(y)) for x, y in zip(X, Y))",
        "[((x[None],), y) for x, y in zip(X, Y)]",
        "[{'input': x, 'label': y} for x, y in zip(X, Y)]",
    ],
)
def test_every_row_comes_once_with_its_label(tmp_path, expression, batch):
    rows, labels = read(tmp_path, expression, batch)
    assert (rows.tolist(), [*map(int, labels)]) == (X.tolist(), Y)


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize(
    "label",
    [
        "[{'bbox': [1, 2, 3, 4], 'category_id': 7, 'area': 12}] * int(y)",
        "{'boxes': torch.tensor([[1, 2, 4, 6]]).repeat(y, 1), 'labels': [7] * int(y)}",
        "torch.tensor([[1, 2, 4, 6, 7]]).repeat(y, 1)",
        "[[1, 2, 4, 6, 7]] * int(y)",
    ],
)
def test_a_picture_has_any_number_of_boxes(tmp_path, label, batch):
    _, labels = read(tmp_path, f"[(x, {label}) for x, y in zip(X, Y)]", batch, "map")
    assert [it.rows.tolist() for it in labels] == [[[1, 2, 4, 6, 0, 7]] * count for count in Y]


@pytest.mark.parametrize(
    ("expression", "said"), [("[]", "no samples"), ("3", "returned int"), ("['a']", "no tensor")]
)
def test_what_is_no_samples_is_refused(tmp_path, expression, said):
    with pytest.raises(InputError, match=said):
        read(tmp_path, expression, 1)


@pytest.mark.parametrize("count", [0, 1, 2, 3])
def test_every_form_of_a_detectors_boxes_reads_alike(count):
    rows = torch.tensor([[1, 2, 3, 4, 0.5, 7]]).repeat(count, 1)
    parts = rows[:, :4], rows[:, 4], rows[:, 5]
    forms = [rows, [rows], rows[None], rows.tolist(), parts, [it.tolist() for it in parts]]
    forms += [dict(zip(("boxes", "scores", it), parts, strict=True)) for it in ("labels", "cls")]
    forms += [[torch.tensor(it.tolist()) for it in parts]]
    assert [found_boxes(it).rows.tolist() for it in forms] == [rows.tolist()] * len(forms)


def test_a_metric_that_stands_twice_is_refused_and_loses_no_limit():
    twice = "cosine: {min: 0.9}", "cosine: {min: 0.5, percentile: worst}"
    with pytest.raises(ConfigError, match="stands twice"):
        Request(models=("timm:any",), metrics=twice).load()
