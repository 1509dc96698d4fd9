"""Samples that opgap adds to an example that could show no fault."""

import functools

import numpy as np
import pytest
import torch
from torch import nn

from opgap.configs.models import ModelConfig
from opgap.tasks.engine.export.exporting import export_model
from opgap.tasks.engine.model.loaded import LoadedApp, LoadedModel
from tests.models.cases import Apply


def exported(folder, module, *example, calibration=(), **fields):
    """Its facts, and each sample's inputs."""
    model = ModelConfig(source="live:model", name="model", import_path=folder, **fields)
    loaded = LoadedModel(module.eval(), example, calibration=calibration)
    data = export_model(LoadedApp.of(loaded), model, folder).data
    return data.facts, [it[0].inputs for it in data.samples(data.facts.samples_at(None))]


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(50, 4), nn.Embedding(8, 4)

    def forward(self, ids, attention_mask, position_ids):
        x = (self.words(ids.long()) + self.places(position_ids)) * attention_mask[..., None]
        return x.sum(1) / attention_mask.sum(1, keepdim=True)


@pytest.mark.parametrize("fill", [0.0, 1.0, 127.0])
def test_a_constant_example_gets_the_same_varied_samples_each_time(tmp_path, fill):
    facts, samples = exported(tmp_path, nn.Conv2d(3, 2, 1), torch.full((1, 3, 4, 4), fill))
    assert (facts.inputs.samples, facts.inputs.added_samples) == (4, 3)
    assert "opgap added 3 seeded random" in facts.warnings[0]
    assert all(it.std() > max(fill, 1) / 2 for (it,) in samples[1:])
    _, again = exported(tmp_path, nn.Conv2d(3, 2, 1), torch.full((1, 3, 4, 4), fill))
    assert all(torch.equal(*pair[0], *pair[1]) for pair in zip(samples, again, strict=True))


def test_ids_masks_and_positions_stay_valid(tmp_path):
    ones = torch.ones(1, 8, dtype=torch.long)
    _, (_, *added) = exported(tmp_path, Encoder(), ones.int(), ones.clone(), torch.arange(8)[None])
    ids, masks, positions = (torch.cat(it) for it in zip(*added, strict=True))
    assert (len(ids.unique()) > 10, 0 <= ids.min() <= ids.max() < 50) == (True, True)
    assert masks.tolist() == [[1] * 8, *[[1] * 6 + [0] * 2] * 2]
    assert positions.tolist() == [[*range(8)]] * 3


def test_a_constant_mask_beside_real_ids_calls_for_nothing(tmp_path):
    ids, mask = torch.arange(10, 18)[None], torch.ones(1, 8)
    facts, _ = exported(tmp_path, Encoder(), ids, mask, torch.arange(8)[None])
    assert (facts.inputs.samples, facts.warnings) == (1, ())


def test_only_the_constant_one_of_two_inputs_is_varied(tmp_path):
    x = torch.randn(2, 4)
    _, samples = exported(tmp_path, nn.Bilinear(4, 4, 2), x, torch.zeros(2, 4))
    assert [(torch.equal(first, x), bool(second.any())) for first, second in samples[1:]] == [
        (True, True)
    ] * 3


@pytest.mark.parametrize(
    "example",
    [
        {"low_res_masks": torch.zeros(1, 1, 6, 6)},
        {"picture": torch.tensor([0.4, 0.5, 0.6])[:, None, None].repeat(1, 6, 6)},
        {"x": torch.arange(6.0), "masked_image": torch.zeros(1, 3, 6, 6)},
        {"x": torch.arange(6.0), "mask": torch.ones(1, 1, 6, 6)},
        {"x": torch.arange(6.0), "strength": torch.zeros(1)},
        {"x": torch.arange(6.0), "shift": torch.zeros(1, 6, dtype=torch.long)},
    ],
    ids=lambda it: [*it][-1],
)
def test_whatever_could_hide_a_fault_is_varied(tmp_path, example):
    class Product(nn.Module):
        def forward(self, **given):
            return functools.reduce(torch.mul, given.values()) + 1

    model = ModelConfig(source="live:model", name="model", import_path=tmp_path)
    data = export_model(
        LoadedApp.of(LoadedModel(Product().eval(), (), example)), model, tmp_path
    ).data
    last = [it[0].inputs[-1] for it in data.samples(data.facts.samples_at(None))]
    assert len({it.numpy().tobytes() for it in last}) == 4


def test_what_stays_the_same_throughout_the_calibration_is_left_so(tmp_path):
    calls = [((torch.randn(2, 4), torch.ones(2, 4)), {}) for _ in range(6)]
    _, samples = exported(tmp_path, nn.Bilinear(4, 4, 2), *calls[0][0], calibration=calls)
    assert all((it[1] == 1).all() for it in samples)


def test_values_keep_to_where_the_model_is_finite(tmp_path):
    facts, samples = exported(tmp_path, Apply(lambda x: x.log().sum()), torch.ones(32))
    assert (facts.inputs.added_samples, all(it.min() > 0 for (it,) in samples)) == (3, True)


def test_a_scripts_calibration_comes_before_random_values(tmp_path):
    calls = [((torch.rand(5, 4) + 10,), {}) for _ in range(6)]
    facts, samples = exported(tmp_path, nn.Linear(4, 4), torch.zeros(1, 4), calibration=calls)
    assert "3 of the calibration samples" in facts.warnings[0]
    assert [it.tolist() for (it,) in samples[1:]] == [it[0][0][:1].tolist() for it in calls[::2]]


def test_other_sizes_are_made_of_the_varied_samples(tmp_path):
    dynamic = {"dims": {"n": (2, 6)}, "shapes": {"input": ("n", 4)}}
    facts, samples = exported(tmp_path, nn.Linear(4, 4), torch.zeros(3, 4), **dynamic)
    assert (facts.inputs.resized_samples > 2, all(it.any() for (it,) in samples[1:])) == (
        True,
        True,
    )


def test_blank_files_get_them_too_and_real_ones_do_not(tmp_path):
    for values, count in ((np.zeros((5, 1, 4)), 3), (np.arange(20.0).reshape(5, 1, 4), 0)):
        np.save(tmp_path / "x.npy", values)
        facts, _ = exported(
            tmp_path, nn.Linear(4, 4), torch.zeros(1, 4), inputs=[tmp_path / "x.npy"]
        )
        assert facts.inputs.added_samples == count


def test_where_no_other_sample_is_valid_nothing_can_pass(tmp_path):
    facts, _ = exported(tmp_path, Apply(lambda x: (-x.abs()).sqrt()), torch.zeros(4))
    assert "opgap could make no others" in facts.why_unjudged
