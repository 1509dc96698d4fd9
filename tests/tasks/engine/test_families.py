"""Models from the hubs, made here with random weights."""

import socket

import pytest
import torch
from PIL import Image

from opgap.configs.models import ModelConfig
from opgap.tasks.engine.inputs.reading import read_samples
from opgap.tasks.engine.inputs.sources.loading import load_model
from opgap.tasks.engine.model.errors import InputError
from opgap.tasks.engine.model.signature import Signature
from tests.models.families import FAMILIES, save_family


def load(source, folder, **fields):
    model = ModelConfig(source=source, name="model", import_path=folder, **fields)
    loaded = load_model(model).methods["forward"]
    return loaded, lambda path: [*read_samples([path], model, loaded, Signature(loaded, model), [])]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_model_of_each_family_loads_and_runs_on_its_example(tmp_path, family):
    loaded, _ = load(f"hf:{save_family(family, tmp_path)}", tmp_path)
    with torch.no_grad():
        assert loaded.model(**loaded.kwargs)[0].isfinite().all()
    if family in ("clip", "siglip"):
        assert {"input_ids", "pixel_values"} <= loaded.kwargs.keys()


def test_a_detector_runs_whole_on_pictures_of_any_proportions(tmp_path):
    loaded, read = load(f"hf:{save_family('detr', tmp_path)}", tmp_path)
    Image.effect_noise((90, 40), 50).save(tmp_path / "wide.png")
    (sample,) = read(tmp_path / "wide.png")
    assert loaded.model(*sample.tensors).pred_boxes.shape == (1, 4, 4)


def test_a_folder_without_tokenizer_files_takes_no_text(tmp_path):
    for file in save_family("bert", tmp_path).glob("tokenizer*"):
        file.unlink()
    (text := tmp_path / "a.txt").write_text("the cat sat")
    with pytest.raises(InputError, match="no tokenizer files"):
        load(f"hf:{tmp_path}", tmp_path, inputs=[text])[1](text)


def test_a_segmenter_of_torchvision_loads_offline_with_its_own_preprocessing(tmp_path, monkeypatch):
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: pytest.fail("it went online"))
    _, read = load("torchvision:lraspp_mobilenet_v3_large", tmp_path, pretrained=False)
    Image.new("RGB", (64, 48)).save(tmp_path / "black.png")
    ((pixels,), _), *_ = read(tmp_path / "black.png")
    assert (pixels.shape, pixels[0, 0].mean()) == ((1, 3, 520, 520), pytest.approx(-0.485 / 0.229))
