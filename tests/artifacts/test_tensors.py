import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from opgap.artifacts.formats import StoreError
from opgap.artifacts.tables.tensors import TensorKey, TensorReader, TensorWriter, read_tensor
from opgap.tasks.graphs.tensors import from_row, to_row

DTYPES = [
    torch.float32,
    torch.float16,
    torch.bfloat16,
    torch.float64,
    torch.int8,
    torch.int64,
    torch.bool,
]


def key(handle, sample=0):
    return TensorKey("operator", sample, handle, 0)


@st.composite
def tensors(draw):
    shape = draw(st.lists(st.integers(0, 4), max_size=4))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 99)))
    tensor = (torch.randn(shape, generator=generator) * 3).to(draw(st.sampled_from(DTYPES)))
    return tensor.permute(draw(st.permutations(range(len(shape)))))


@given(st.lists(tensors(), min_size=1, max_size=4))
def test_any_tensor_comes_back_in_logical_order(tmp_path_factory, values):
    path = tmp_path_factory.getbasetemp() / "round trip.parquet"
    with TensorWriter(path) as writer:
        for handle, value in enumerate(values, 1):
            writer.write(to_row(key(handle), value))
    with TensorReader(path) as reader:
        for handle, value in enumerate(values, 1):
            row = reader.get(key(handle))
            assert row == read_tensor(path, handle, 0, 0)
            torch.testing.assert_close(from_row(row), value, rtol=0, atol=0)
            assert np.array_equal(row.to_numpy(), value.double().numpy())


def test_a_row_has_figures_for_sql_and_raw_quantized_bytes():
    row = to_row(key(1), torch.tensor([2.0, float("nan"), -1.0]))
    assert (row.min, row.max, row.nan_count) == (-1, 2, 1)
    row = to_row(key(1), torch.tensor([-1, 5], dtype=torch.int8), scale=0.5, zero_point=1)
    assert (row.data, row.to_numpy().tolist()) == (b"\xff\x05", [-1.0, 2.0])


def test_a_large_tensor_has_a_row_group_to_itself(tmp_path):
    with TensorWriter(tmp_path / "file") as writer:
        for handle, size in enumerate([4, 4, 100_000, 100_000, 4], 1):
            writer.write(to_row(key(handle), torch.zeros(size)))
    metadata = pq.read_metadata(tmp_path / "file")
    assert [metadata.row_group(i).num_rows for i in range(metadata.num_row_groups)] == [2, 1, 1, 1]
    assert metadata.metadata[b"opgap.format"] == b"1"
    assert read_tensor(tmp_path / "file", 9, 0, 0) is None


@given(st.binary(max_size=64), st.sampled_from([*DTYPES[:-1], torch.uint16, torch.complex64]))
def test_any_bits_come_back_also_those_of_nans_and_infinities(tmp_path_factory, raw, dtype):
    path, raw = tmp_path_factory.getbasetemp() / "bits.parquet", raw[: len(raw) // 8 * 8]
    tensor = torch.tensor(list(raw + bytes(8)), dtype=torch.uint8).view(dtype)
    with TensorWriter(path) as writer:
        writer.write(to_row(key(1), tensor))
    row = read_tensor(path, 1, 0, 0)
    assert bytes(from_row(row).view(torch.uint8).tolist()) == row.data == raw + bytes(8)
    assert row.nan_count == sum(value != value for value in tensor.tolist())


def test_a_large_file_has_larger_row_groups_and_so_a_short_footer(tmp_path):
    values = torch.zeros(40_000)
    with TensorWriter(tmp_path / "file") as writer:
        for number in range(2000):
            values[0] = number
            writer.write(to_row(key(number % 50 + 1, number // 50), values))
    metadata = pq.read_metadata(tmp_path / "file")
    sizes = [metadata.row_group(i).num_rows for i in range(metadata.num_row_groups)]
    assert (set(sizes[:400]), max(sizes) < 32, len(sizes) < 550) == ({1}, True, True)
    with TensorReader(tmp_path / "file") as reader:
        assert from_row(reader.get(key(7, 39)))[0] == 1956
    assert read_tensor(tmp_path / "file", 7, 39, 0).to_numpy()[0] == 1956


@given(st.floats(0.05, 0.9), st.integers(0, 7))
def test_a_flipped_bit_in_a_tensor_is_noticed_as_it_is_read(tmp_path_factory, place, bit):
    path = tmp_path_factory.getbasetemp() / "flipped.parquet"
    with TensorWriter(path) as writer:
        writer.write(
            to_row(key(1), torch.randn(20_000, generator=torch.Generator().manual_seed(0)))
        )
    content = bytearray(path.read_bytes())
    content[int(place * len(content))] ^= 1 << bit
    path.write_bytes(content)
    with pytest.raises(StoreError, match=r"damaged\. 'opgap rerun'"):
        read_tensor(path, 1, 0, 0)
