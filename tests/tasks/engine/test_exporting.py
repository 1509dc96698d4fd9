"""What export has to say of a model's example and samples."""

import numpy as np
import pytest
import torch
from torch import nn

from opgap.configs.models import ModelConfig
from opgap.tasks.engine.export.exporting import export_model
from opgap.tasks.engine.model.loaded import LoadedApp, LoadedModel
from tests.models.cases import Apply

VARIED = np.arange(12, dtype="float32").reshape(3, 1, 4) / 12


def warnings_of(folder, module, *example, samples=None):
    inputs = [] if samples is None else [folder / "samples.npy"]
    for file in inputs:
        np.save(file, samples)
    model = ModelConfig(source="a:b", name="b", import_path=folder, inputs=inputs)
    loaded = LoadedApp.of(LoadedModel(module.eval(), example))
    return " ".join(export_model(loaded, model, folder).data.facts.warnings)


@pytest.mark.parametrize(
    ("function", "samples", "words"),
    [
        (torch.tanh, VARIED * np.float32([[[1]], [[0]], [[1]]]), "input is constant in sample 1"),
        (torch.tanh, VARIED[[0, 0, 0]], "The 3 samples are identical"),
        (lambda x: (x - 2).relu(), VARIED, "one and the same value"),
        (lambda x: x * 0 + torch.arange(4), VARIED, "gives the model the same outputs"),
        (lambda x: (x.sin(), x * 0), VARIED, "is constant, so a pass says little about it"),
    ],
)
def test_samples_that_cannot_tell_right_from_wrong_are_doubted(tmp_path, function, samples, words):
    assert words in warnings_of(tmp_path, Apply(function), torch.randn(1, 4), samples=samples)


def test_so_is_a_blank_picture_after_other_arguments(tmp_path):
    words, blank = torch.randn(1, 3, 2, 4), torch.zeros(1, 3, 2, 4)
    np.savez(tmp_path / "pair.npz", words, blank)
    model = ModelConfig(
        source="a:b", name="b", import_path=tmp_path, inputs=[tmp_path / "pair.npz"]
    )
    loaded = LoadedApp.of(LoadedModel(nn.Bilinear(4, 4, 2).eval(), (words, words + 1)))
    assert "hardly vary in 'input2'" in export_model(loaded, model, tmp_path).data.facts.warnings[0]


def test_varied_samples_are_not(tmp_path):
    assert warnings_of(tmp_path, nn.Tanh(), torch.randn(1, 4), samples=VARIED) == ""


def test_an_example_that_opgap_had_to_copy_is_reported(tmp_path):
    x = torch.randn(3, 8)
    assert "is a slice" in warnings_of(tmp_path, nn.Tanh(), x[:, ::2])
    assert "one tensor for both" in warnings_of(tmp_path, nn.Bilinear(8, 8, 2), x, x)
