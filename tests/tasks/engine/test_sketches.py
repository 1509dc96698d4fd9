"""The picture of an operator's tensor."""

from types import SimpleNamespace

import torch
from hypothesis import given
from hypothesis import strategies as st

from opgap.artifacts.records import Sketch
from opgap.tasks.engine.blame.pictures import sketch
from opgap.tasks.engine.compare.evidence import Deviation

PAIRS = st.lists(st.tuples(st.floats(width=32), st.floats(width=32)), min_size=1, max_size=50)


def sketch_of(right, wrong, node=None, scale=None):
    tensors = SimpleNamespace(accumulated=lambda group: Deviation(right, wrong), number=0, call=0)
    tap = SimpleNamespace(debug_handle=1, output_index=0, scale=scale, zero_point=0)
    return sketch(tensors, SimpleNamespace(tap=tap, node=node, factors=None))


@given(PAIRS)
def test_any_values_are_all_counted_and_survive_being_stored(pairs):
    right, wrong = torch.tensor(pairs).T
    found = sketch_of(right, wrong)
    assert [sum(found.reference), sum(found.device)] == [
        it.isfinite().sum() for it in (right, wrong)
    ]
    assert Sketch.model_validate_json(found.model_dump_json()) == found


def test_it_counts_what_a_quantizer_clips_and_finds_the_channel():
    graph, quantize = torch.fx.Graph(), torch.ops.quantized_decomposed.quantize_per_tensor.default
    node = graph.call_function(quantize, (graph.placeholder("x"), 0.1, 0, -128, 127, torch.int8))
    right = torch.zeros(1, 3, 2, 2)
    right[0, 1, 0] = torch.tensor([20.0, 12.72])
    found = sketch_of(right, right.clamp(max=12.7), node, scale=0.1)
    assert (found.clipped, found.by_channel) == (1, (0, 7.3, 0))
    assert [round(it, 3) for it in found.bounds] == [-12.8, 12.7]
