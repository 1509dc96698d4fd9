"""A long sample and its state stay on disk, and read as they would from memory."""

import gc
import weakref

import torch
from hypothesis import given
from hypothesis import strategies as st

from opgap.artifacts.tables.state import only_changes
from opgap.artifacts.tables.tensors import TensorKey
from opgap.tasks.graphs.samples import Call, lazy_sample
from opgap.tasks.graphs.state import StateLog
from opgap.tasks.graphs.tensors import to_row


@given(st.lists(st.slices(40), max_size=3))
def test_a_stored_sample_is_sliced_as_a_list_is(slices):
    calls = [Call("forward", [turn]) for turn in range(40)]
    sample = lazy_sample(calls.__getitem__, len(calls))
    for part in slices:
        calls, sample = calls[part], sample[part]
    assert ([*sample], [sample[~at] for at in range(len(sample))]) == (calls, calls[::-1])


def test_it_keeps_the_call_in_use_and_lets_the_old_ones_go():
    sample, seen = lazy_sample(lambda turn: Call("forward", [torch.zeros(1)]), 500), []
    for turn, call in enumerate(sample):
        call.inputs[0].add_(1)
        assert sample[turn].inputs[0] == 1
        seen.append(weakref.ref(call.inputs[0]))
    gc.collect()
    assert sum(it() is not None for it in seen) <= 16


@given(
    st.lists(st.none() | st.sampled_from([0, 1, 2, slice(None)]), min_size=1, max_size=12),
    st.randoms(),
)
def test_the_state_after_any_call_is_read_in_any_order(writes, random):
    value, last, rows, expected = torch.zeros(3, 4), None, [], []
    for call, place in enumerate(writes):
        if place is not None:
            value[place] = call + 1
            row = to_row(TensorKey("state", 0, 1, 0, call), value, node_id="cache")
            rows.append(only_changes(row, last))
            last = row
        expected.append(last and value.tolist())
    log = StateLog(rows)
    for call in random.sample(range(len(writes)), len(writes)):
        found = log.value("cache", call)
        assert (found if found is None else found.tolist()) == expected[call]
