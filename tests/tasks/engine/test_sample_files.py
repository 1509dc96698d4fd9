"""Ordinary files that are easily misread, or dropped in silence."""

import struct
import zlib

import imagecodecs
import numpy as np
import pytest
import soundfile
import torch
from PIL import Image

from opgap.tasks.engine.model.errors import InputError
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


def wide_png(pixels):
    """Pillow writes 16 bits in grey alone."""

    def chunk(kind, data):
        return struct.pack(f">I{len(data) + 4}sI", len(data), kind + data, zlib.crc32(kind + data))

    header = struct.pack(">IIBB3x", 2, 2, 16, {2: 4, 3: 2, 4: 6}[pixels.shape[-1]])
    rows = zlib.compress(b"".join(b"\0" + row.tobytes() for row in pixels))
    return (
        b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", rows) + chunk(b"IEND", b"")
    )


@pytest.mark.parametrize("kind", ["LA.png", "RGB.png", "RGBA.png", "RGB.ppm", "RGB.tif"])
@pytest.mark.parametrize("bits", [8, 16])
def test_so_do_they_in_colour_and_with_an_alpha_channel(tmp_path, kind, bits):
    planes = [np.full((2, 2), 65535) if it == "A" else RAMP << (bits - 8) for it in kind[:-4]]
    wide = np.stack(planes, -1).astype(">u2")
    data = wide_png(wide) if kind.endswith("png") else b"P6 2 2 65535\n" + wide.tobytes()
    data = imagecodecs.tiff_encode(wide.astype("u2"), compression="lzw") if "tif" in kind else data
    (tmp_path / kind).write_bytes(data)
    assert pixels(tmp_path) == [RAMP.tolist()]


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


@pytest.mark.parametrize("name", ["LICENSE.txt", "MIT-LICENSE.txt", "README_en.txt"])
def test_a_licence_beside_a_table_is_no_input(tmp_path, name):
    (tmp_path / "rows.csv").write_text("text\nthe cat\n")
    (tmp_path / name).write_text("on mat\n" * 100)
    warnings = []
    samples = read(tmp_path, IDS, tokenizer=word_tokenizer(), warnings=warnings)
    assert [it[0].tolist() for it in samples] == [[[2, 3]]]
    assert name in warnings[0]


def test_nor_is_it_beside_files_that_cannot_be_read(tmp_path):
    for name in ("LICENSE.txt", "scan.dcm"):
        (tmp_path / name).write_text("on mat")
    with pytest.raises(InputError, match=r"no samples, only LICENSE\.txt, scan\.dcm"):
        read(tmp_path, IDS, tokenizer=word_tokenizer())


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


def test_a_sample_counts_once_beside_its_copies_and_their_lists(tmp_path):
    np.ones(4, np.float32).tofile(tmp_path / "my cat.raw")
    (tmp_path / "host.txt").write_text(f"../{tmp_path.name}/my cat.raw")
    (tmp_path / "phone.txt").write_text("/data/local/tmp/my cat.raw")
    warnings = []
    assert pixels(tmp_path, warnings=warnings) == [[[255, 255], [255, 255]]]
    assert "skipped: host.txt." in warnings[0]
    Image.fromarray(RAMP.astype(np.uint8)).save(tmp_path / "my cat.png")
    assert pixels(tmp_path) == [RAMP.tolist()]


@pytest.mark.parametrize("dtype", [np.int32, np.int64, np.float32])
def test_raw_token_ids_of_any_length_are_told_from_pairs_of_them(tmp_path, dtype):
    np.arange(1, 9, dtype=dtype).tofile(tmp_path / "ids.raw")
    warnings, length = [], {"dims": {"n": [2, 16]}, "shapes": {"x": [1, "n"]}}
    ((ids,),) = read(tmp_path, IDS, warnings=warnings, **length)
    assert (ids.tolist(), bool(warnings)) == ([[*range(1, 9)]], dtype != np.int64)


def test_a_raw_file_of_another_size_is_refused(tmp_path):
    X[0, 0].numpy().tofile(tmp_path / "x.raw")
    with pytest.raises(InputError, match=r"has 16 bytes, and 'x' takes float32 \[2, 4\]"):
        read(tmp_path, torch.zeros(2, 4))


@pytest.mark.parametrize(("name", "tolerance"), [("a.flac", 1e-4), ("a.mp3", 0.05)])
def test_compressed_sound_is_the_same_sound(tmp_path, name, tolerance):
    soundfile.write(tmp_path / name, tone(8000), 8000)
    ((wave,),) = read_sound(tmp_path)
    assert np.abs(wave[0].numpy() - tone(8000))[40:-40].max() < tolerance


@pytest.mark.parametrize("labels", [[*"abc"], np.array([*"abc"], object), ["é".encode()] * 3])
def test_labels_in_words_may_ride_along_in_an_npz(tmp_path, labels):
    file = save(tmp_path / "a.npz", {"images": X, "labels": labels})
    torch.testing.assert_close(read(file, torch.zeros(2, 4)), [[it] for it in X])


def test_labels_do_not_stand_in_for_inputs_that_cannot_be_read(tmp_path):
    file = save(tmp_path / "a.npz", {"rows": np.ones((4, 4), object), "labels": np.arange(4.0)})
    with pytest.raises(InputError, match="no array of numbers to take as input"):
        read(file, torch.zeros(1, 4))


def test_a_cast_and_a_change_of_layout_are_reported(tmp_path):
    warnings = []
    read(save(tmp_path / "a.pt", [X[0].double().mT.contiguous().mT]), X[0], warnings=warnings)
    assert "stored as float64, and was cast to float32" in warnings[0]
    assert "other strides than its example" in warnings[1]


def test_so_is_the_layout_of_a_stack(tmp_path):
    stack, warnings = torch.rand(4, 2, 2, 3).permute(0, 3, 1, 2), []
    read(save(tmp_path / "a.pt", stack), torch.zeros(1, 3, 2, 2), warnings=warnings)
    assert "other strides than its example" in warnings[0]
