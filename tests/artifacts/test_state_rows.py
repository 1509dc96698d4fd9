"""State is stored as the rows that each call changes."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from opgap.artifacts.tables.state import only_changes, whole
from opgap.artifacts.tables.tensors import TensorKey
from opgap.tasks.graphs.tensors import to_row

KEY = TensorKey("state", 0, 1, 0)


@given(
    shape=st.lists(st.integers(0, 5), max_size=4),
    dtype=st.sampled_from(
        [torch.float32, torch.bfloat16, torch.int64, torch.bool, torch.complex128]
    ),
    writes=st.lists(
        st.tuples(st.integers(0, 9), st.integers(0, 9), st.sampled_from([0, 1, 3])), max_size=6
    ),
)
def test_any_series_of_writes_comes_back_whole(shape, dtype, writes):
    value, before, restored = torch.zeros(shape, dtype=dtype), None, None
    for axis, row, number in writes:
        is_sliced = shape and value.numel()
        part = (
            value.select(axis % len(shape), row % shape[axis % len(shape)]) if is_sliced else value
        )
        part.fill_(number)
        now = to_row(KEY, value)
        restored, before = whole(only_changes(now, before), restored), now
        assert restored == now


def test_a_token_takes_one_row_of_its_cache():
    cache = torch.zeros(1, 3, 100, 8)
    cache[:, :, :40] = torch.nan
    before = to_row(KEY, cache)
    cache[:, :, 40] = 1
    stored = only_changes(to_row(KEY, cache), before)
    assert (stored.changed_axis, stored.changed_rows, len(stored.data)) == (2, (40,), 3 * 8 * 4)
