import numpy as np
import pyarrow.parquet as pq
import torch
from hypothesis import given
from hypothesis import strategies as st

from opgap.artifacts.tensors import TensorKey, TensorReader, TensorWriter, read_tensor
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
