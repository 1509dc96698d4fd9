import pytest
import torch

from opgap.tasks.graphs import layers


@pytest.mark.parametrize("way", [("linear", 4, 32), ("linear", 8, None), ("embedding", 4, 32)])
def test_a_weight_is_quantized_alike_in_pieces(way, monkeypatch):
    weight = torch.randn(10, 64, generator=torch.Generator().manual_seed(0))
    whole = layers.quantized(weight, *way)
    monkeypatch.setattr(layers, "_VALUES_AT_ONCE", 3 * 64)
    pieced, (names, details) = layers.quantized(weight, *way), whole.__tensor_flatten__()
    assert pieced.__tensor_flatten__() == (names, details)
    assert all(torch.equal(getattr(whole, it), getattr(pieced, it)) for it in names)
