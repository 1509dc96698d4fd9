"""Reading test and calibration samples."""

import codecs
from pathlib import Path

import numpy as np
import psutil
import pytest
import safetensors.torch
import torch
from PIL import Image
from scipy.io import wavfile

from opgap.configs.models import ModelConfig
from opgap.tasks.engine.inputs.reading import read_samples
from opgap.tasks.engine.model.errors import InputError
from opgap.tasks.engine.model.loaded import LoadedModel
from opgap.tasks.engine.model.signature import Signature
from tests.models.hub import word_tokenizer

X = torch.arange(24.0).reshape(3, 2, 4)
IDS = torch.arange(6).reshape(3, 2)


class Takes(torch.nn.Module):
    def forward(self, x, ids=None, gain=1.0):
        return x


def read(path, *example, warnings=None, **options):
    own = {
        name: options.pop(name, None)
        for name in ("tokenizer", "prepare_image", "feature_extractor")
    }
    model = ModelConfig(source="a:b", name="b", import_path=Path(), **options)
    loaded = LoadedModel(Takes(), example, **own)
    notes = [] if warnings is None else warnings
    return [
        it.tensors for it in read_samples([path], model, loaded, Signature(loaded, model), notes)
    ]


def save(path, content):
    savers = {
        ".npy": lambda: np.save(path, content),
        ".npz": lambda: (
            np.savez(path, **content) if isinstance(content, dict) else np.savez(path, *content)
        ),
        ".pt": lambda: torch.save(content, path),
        ".safetensors": lambda: safetensors.torch.save_file(content, path),
    }
    savers[path.suffix]()
    return path


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("stack.npy", X.numpy()),
        ("long batch.npy", X.reshape(6, 4).numpy()),
        ("foreign.npy", np.asfortranarray(X.numpy().astype(">f8"))),
        ("any name.npz", {"images": X}),
        ("list.pt", list(X)),
        ("tuples.pt", [(sample,) for sample in X]),
        ("named.safetensors", {"x": X}),
    ],
)
def test_three_samples_of_one_argument(tmp_path, name, content):
    samples = read(save(tmp_path / name, content), torch.zeros(2, 4))
    torch.testing.assert_close(samples, [[sample] for sample in X], rtol=0, atol=0)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("named.npz", {"ids": IDS.int(), "x": X, "labels": IDS}),
        ("positional.npz", (X, IDS)),
        ("tuple.pt", (X, IDS)),
        ("dicts.pt", [{"x": x, "ids": ids} for x, ids in zip(X, IDS, strict=True)]),
        ("with constants.pt", [(x, ids, 2.0) for x, ids in zip(X, IDS, strict=True)]),
    ],
)
def test_three_samples_of_several_arguments(tmp_path, name, content):
    samples = read(save(tmp_path / name, content), torch.zeros(2, 4), IDS[0], 2.0)
    torch.testing.assert_close(
        samples, [[x, ids] for x, ids in zip(X, IDS, strict=True)], rtol=0, atol=0
    )


def test_a_folder_is_read_in_natural_order_up_to_a_limit(tmp_path):
    for number in (10, 2, 1):
        save(tmp_path / f"{number}.npy", np.full(4, number))
    (tmp_path / "1.wav").write_bytes(b"what the features were made from")
    (tmp_path / "._1.npy").write_bytes(b"macOS leaves these")
    samples = read(tmp_path, torch.zeros(1, 4), max_samples=2)
    assert [sample[0].tolist() for sample in samples] == [[[1] * 4], [[2] * 4]]


@pytest.mark.parametrize(
    ("name", "content", "reason"),
    [
        ("a.npz", {"x": X[:, :, :3], "ids": IDS}, "same number of samples|has shape"),
        (
            "a.npz",
            {"x": X[0, :, :3], "ids": IDS[0]},
            r"has shape \[2, 3\], but the model takes \[2, 4\]",
        ),
        ("a.npz", {"x": X, "idz": IDS}, "Did you mean 'ids'"),
        ("a.npz", {"x": X, "ids": IDS + 0.5}, "do not fit the model's int64"),
        ("a.npy", X.numpy(), "holds 1 value"),
        ("a.pt", (X, IDS, 3.0), "export fixed it"),
        ("a.pt", Path("an object"), "running code"),
        ("a.npy", np.array([{}], dtype=object), "cannot be read"),
    ],
)
def test_samples_that_do_not_fit_are_refused(tmp_path, name, content, reason):
    with pytest.raises(InputError, match=reason):
        read(save(tmp_path / name, content), torch.zeros(2, 4), IDS[0], 2.0)


@pytest.mark.parametrize("name", ["a.npy", "a.npz", "a.pt", "a.safetensors", "a.png"])
@pytest.mark.parametrize("content", [b"", b"\x93NUMPY\x01"])
def test_an_empty_or_cut_file_is_named(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=f"{name} cannot be read"):
        read(tmp_path / name, torch.zeros(1, 3, 4, 4))


def test_images_of_any_mode_and_size_fill_the_models_batches(tmp_path):
    Image.new("RGBA", (30, 9), (255, 0, 51, 255)).save(tmp_path / "a.PNG")
    Image.new("L", (5, 5), 102).save(tmp_path / "b.bmp")
    Image.fromarray(np.full((5, 5), 51 * 257, np.uint16)).save(tmp_path / "c.png")
    (tmp_path / "labels.txt").write_text("cat")
    samples = read(tmp_path, torch.zeros(2, 3, 4, 6), image_mean=(0.2,), image_std=(0.2, 0.2, 0.1))
    corners = torch.cat([sample[0][:, :, 0, 0] for sample in samples])
    torch.testing.assert_close(
        corners, torch.tensor([[4, -1, 0], [1, 1, 2], [0, 0, 0], [0, 0, 0.0]])
    )


def test_text_is_padded_and_cut_to_the_models_length(tmp_path):
    (tmp_path / "a.txt").write_bytes(codecs.BOM_UTF8 + b"the cat\r\n\r\nthe cat sat on the mat\r\n")
    warnings = []
    example = torch.zeros(1, 4, dtype=torch.int64)
    samples = read(tmp_path / "a.txt", example, tokenizer=word_tokenizer(), warnings=warnings)
    assert [sample[0].tolist() for sample in samples] == [[[2, 3, 0, 0]], [[2, 3, 4, 5]]]
    assert "cut to 4 tokens" in warnings[0]
    with pytest.raises(InputError, match="needs a tokenizer"):
        read(tmp_path / "a.txt", example)


def test_a_list_of_dictionaries_is_a_list_of_samples_even_if_they_lack_an_argument(tmp_path):
    samples = read(save(tmp_path / "a.pt", [{"x": X[0]}, {"x": X[1]}]), torch.zeros(2, 4), X[2])
    torch.testing.assert_close(samples, [[X[0], X[2]], [X[1], X[2]]])


def test_labels_after_the_arguments_are_ignored_with_a_warning(tmp_path):
    warnings = []
    samples = read(
        save(tmp_path / "a.pt", [(x, 7) for x in X]), torch.zeros(2, 4), warnings=warnings
    )
    torch.testing.assert_close(samples, [[x] for x in X])
    assert "ignored" in warnings[0]


VARYING = {"dims": {"n": [2, 8]}, "shapes": {"x": ["n", 4], "ids": ["n"]}}


def test_samples_keep_their_sizes_and_a_missing_argument_follows(tmp_path):
    file = save(tmp_path / "x.pt", [{"x": torch.ones(length, 4)} for length in (7, 2)])
    samples = read(file, torch.zeros(4, 4), torch.arange(4), **VARYING)
    assert [(len(x), len(ids)) for x, ids in samples] == [(7, 7), (2, 2)]


@pytest.mark.parametrize(
    ("rows", "ids", "words"), [(12, 12, r"takes \[2..8, 4\]"), (5, 6, "vary together")]
)
def test_sizes_beyond_the_bounds_or_out_of_step_are_refused(tmp_path, rows, ids, words):
    file = save(tmp_path / "x.npz", {"x": torch.ones(rows, 4), "ids": torch.arange(ids)})
    with pytest.raises(InputError, match=words):
        read(file, torch.zeros(4, 4), torch.arange(4), **VARYING)


def test_a_list_of_samples_may_hold_python_ints(tmp_path):
    file = save(tmp_path / "x.pt", [(X[0], 3), (X[1], 5)])
    assert [int(count) for _, count in read(file, X[0], torch.tensor(1))] == [3, 5]


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.webp", "a.tiff", "a.bmp", "a.gif"])
def test_half_an_image_is_refused(tmp_path, name):
    file, pixels = tmp_path / name, np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8)
    Image.fromarray(pixels).save(file)
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])
    with pytest.raises(InputError, match=f"{name} cannot be read as an image"):
        read(file, torch.zeros(1, 3, 4, 4))


@pytest.mark.parametrize(
    ("image", "kind", "reason"),
    [
        (Image.new("F", (4, 4)), "TIFF", "no known range"),
        (Image.new("RGB", (4, 4)), "EPS", "none of JPEG, PNG"),
        (Image.new("RGB", (9000, 1)), "PNG", "9000×1 pixels"),
    ],
)
def test_an_image_that_cannot_be_converted_says_why(tmp_path, image, kind, reason):
    image.save(tmp_path / "a.png", kind)
    with pytest.raises(InputError, match=reason):
        read(
            tmp_path / "a.png",
            torch.zeros(1, 3, 4, 4),
            prepare_image=lambda it: torch.ones(3, 4, 4),
        )


class Hostile:
    def __init__(self, witness):
        self.witness = witness

    def __reduce__(self):
        return Path.touch, (self.witness,)


@pytest.mark.parametrize("name", ["a.pt", "a.npy", "a.npz"])
def test_no_data_file_runs_code(tmp_path, name):
    content = Hostile(tmp_path / "ran")
    content = content if name == "a.pt" else np.array([content], dtype=object)
    with pytest.raises(InputError, match="cannot be read"):
        read(save(tmp_path / name, {"x": content} if name == "a.npz" else content), X[0])
    assert not (tmp_path / "ran").exists()


def read_sound(file, **options):
    from transformers import Wav2Vec2FeatureExtractor

    extractor = Wav2Vec2FeatureExtractor(sampling_rate=8000, do_normalize=False)

    def renamed(wave, sampling_rate):
        return {"x": extractor(wave, sampling_rate=sampling_rate)["input_values"]}

    renamed.sampling_rate = 8000
    return read(file, torch.zeros(1, 800), feature_extractor=renamed, **options)


def tone(rate, seconds=0.1):
    return np.sin(2 * np.pi * 200 * np.arange(int(rate * seconds)) / rate) / 2


@pytest.mark.parametrize(
    ("rate", "stored"),
    [
        (8000, tone(8000).astype(np.float32)),
        (8000, (tone(8000) * 128 + 128.5).astype(np.uint8)),
        (44100, np.stack([(tone(44100) * 2**15).astype(np.int16)] * 2, axis=1)),
        (16000, (tone(16000, 0.2) * 2**31).astype(np.int32)),
    ],
)
def test_a_recording_of_any_rate_depth_and_channels_is_the_same_sound(tmp_path, rate, stored):
    wavfile.write(tmp_path / "a.WAV", rate, stored)
    warnings = []
    ((wave,),) = read_sound(tmp_path / "a.WAV", warnings=warnings)
    assert np.abs(wave[0].numpy() - tone(8000))[20:-20].max() < 0.005
    assert bool(warnings) == (len(stored) > rate / 10)


@pytest.mark.parametrize("kept", [0, 30, 500])
def test_a_cut_recording_is_refused(tmp_path, kept):
    file = tmp_path / "a.wav"
    wavfile.write(file, 8000, tone(8000))
    file.write_bytes(file.read_bytes()[:kept])
    with pytest.raises(InputError, match="empty or cut short"):
        read_sound(file)


def test_of_a_large_file_only_the_samples_that_are_used_are_read(tmp_path):
    # A sparse file of 2 GB, which takes no room on the disk.
    np.lib.format.open_memmap(tmp_path / "x.npy", "w+", np.float32, (2_000_000, 256))[1] = 7
    model = ModelConfig(source="a:b", name="b", import_path=Path(), max_samples=2)
    loaded, process = LoadedModel(Takes(), (torch.zeros(1, 256),)), psutil.Process()
    before = process.memory_info().rss
    samples = read_samples([tmp_path / "x.npy"], model, loaded, Signature(loaded, model), [])
    assert [next(samples).tensors[0].max().item() for _ in range(2)] == [0, 7]
    assert process.memory_info().rss - before < 200 << 20
