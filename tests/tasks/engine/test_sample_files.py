"""Ordinary files that are easily misread, or dropped in silence."""

import numpy as np
import pytest
import soundfile
import torch
from PIL import Image

from opgap.tasks.engine.errors import InputError
from tests.helpers import ROOT
from tests.models.hub import word_tokenizer
from tests.tasks.engine.test_samples import X, read, read_sound, save, tone

GREY = torch.zeros(1, 1, 2, 2)
IDS = torch.zeros(1, 2, dtype=torch.int64)
RAMP = np.array([[0, 51], [102, 255]])


def pixels(path, example=GREY, **options):
    return [(sample[0][0, 0] * 255).round().tolist() for sample in read(path, example, **options)]


@pytest.mark.parametrize(("ink", "paper"), [(0, 255), (255, 0)])
def test_a_drawing_on_a_transparent_ground_stays_visible(tmp_path, ink, paper):
    drawn, warnings = np.full((2, 2, 4), ink, np.uint8), []
    drawn[..., 3] = [[255, 0], [0, 255]]
    Image.fromarray(drawn).save(tmp_path / "a.png")
    assert pixels(tmp_path, warnings=warnings) == [[[ink, paper], [paper, ink]]]
    assert any("transparent" in it for it in warnings)


@pytest.mark.parametrize("name", ["a.png", "a.pgm", "a.tiff"])
@pytest.mark.parametrize("bits", [8, 12, 16])
def test_sixteen_bit_pictures_keep_their_contrast_at_any_real_depth(tmp_path, name, bits):
    Image.fromarray((RAMP << (bits - 8)).astype(np.uint16)).save(tmp_path / name)
    warnings = []
    assert pixels(tmp_path, warnings=warnings) == [RAMP.tolist()]
    assert any(f"only {bits} bits" in it for it in warnings) == (bits < 16)


def test_a_dark_picture_among_bright_ones_stays_dark(tmp_path):
    for name, shift in (("a.png", 0), ("b.png", 8)):
        Image.fromarray((RAMP << shift).astype(np.uint16)).save(tmp_path / name)
    assert pixels(tmp_path) == [[[0, 0], [0, 0]], RAMP.tolist()]


def test_every_file_of_a_folder_is_used_or_named(tmp_path):
    folder, elsewhere, warnings = tmp_path / "photos", tmp_path / "elsewhere", []
    for it in (folder, elsewhere):
        it.mkdir()
    Image.new("L", (8, 8), 50).save(folder / "a.jfif", "JPEG")
    Image.new("L", (8, 8), 100).save(folder / "b.avif", quality=100)
    Image.new("L", (8, 8), 150).save(elsewhere / "c.png")
    (folder / "linked").symlink_to(elsewhere)
    (elsewhere / "back").symlink_to(folder)
    for name in ("labels.txt", "scan.dcm"):
        (folder / name).write_text("no picture")
    assert [it[0][0] for it in pixels(folder, warnings=warnings)] == [50, 100, 150]
    (skipped,) = (it for it in warnings if "skipped" in it)
    assert all(name in skipped for name in ("labels.txt", "scan.dcm", "linked/back"))


def test_a_phones_heic_photo_is_read():
    ((red,),) = read(ROOT / "tests/models/red.heic", torch.zeros(1, 3, 2, 2))
    torch.testing.assert_close(red[0, :, 0, 0], torch.tensor([1.0, 0, 0]), atol=0.03, rtol=0)


def test_a_licence_beside_a_table_is_no_input(tmp_path):
    (tmp_path / "rows.csv").write_text("text\nthe cat\n")
    (tmp_path / "LICENSE.txt").write_text("on mat\n" * 100)
    warnings = []
    samples = read(tmp_path, IDS, tokenizer=word_tokenizer(), warnings=warnings)
    assert [it[0].tolist() for it in samples] == [[[2, 3]]]
    assert "LICENSE.txt" in warnings[0]


def test_text_that_the_tokenizer_does_not_know_is_doubted(tmp_path):
    (tmp_path / "a.txt").write_text("die Katze\n")
    warnings = []
    read(tmp_path, IDS, tokenizer=word_tokenizer(), warnings=warnings)
    assert "100% of the text becomes the unknown token" in warnings[0]


@pytest.mark.parametrize(
    "line", ["x{0}.raw ids{0}.raw", "ids:=/data/local/tmp/ids{0}.raw x:=inputs\\x{0}.raw"]
)
@pytest.mark.parametrize("path", ["", "input_list.txt"])
def test_qualcomms_raw_files_are_read_by_their_list(tmp_path, line, path):
    for at in (0, 1):
        X[at].numpy().tofile(tmp_path / f"x{at}.raw")
        np.array([at, 7], np.int32).tofile(tmp_path / f"ids{at}.raw")
    (tmp_path / "input_list.txt").write_text(f"#output\r\n{line.format(1)}\r\n{line.format(0)}")
    samples = read(tmp_path / path, torch.zeros(2, 4), IDS)
    torch.testing.assert_close(samples, [[X[at], torch.tensor([[at, 7]])] for at in (1, 0)])


def test_a_raw_file_of_another_size_is_refused(tmp_path):
    X[0, 0].numpy().tofile(tmp_path / "x.raw")
    with pytest.raises(InputError, match=r"has 16 bytes, and 'x' takes float32 \[2, 4\]"):
        read(tmp_path, torch.zeros(2, 4))


@pytest.mark.parametrize(("name", "tolerance"), [("a.flac", 1e-4), ("a.mp3", 0.05)])
def test_compressed_sound_is_the_same_sound(tmp_path, name, tolerance):
    soundfile.write(tmp_path / name, tone(8000), 8000)
    ((wave,),) = read_sound(tmp_path)
    assert np.abs(wave[0].numpy() - tone(8000))[40:-40].max() < tolerance


@pytest.mark.parametrize("dtype", [str, object])
def test_labels_in_words_may_ride_along_in_an_npz(tmp_path, dtype):
    file = save(tmp_path / "a.npz", {"images": X, "labels": np.array([*"abc"], dtype)})
    torch.testing.assert_close(read(file, torch.zeros(2, 4)), [[it] for it in X])


def test_a_cast_and_a_change_of_layout_are_reported(tmp_path):
    warnings = []
    read(save(tmp_path / "a.pt", [X[0].double().mT.contiguous().mT]), X[0], warnings=warnings)
    assert "stored as float64, and was cast to float32" in warnings[0]
    assert "other strides than its example" in warnings[1]
