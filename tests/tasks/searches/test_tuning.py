"""The changes to weights, one by one."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torchao import quantization as ao

from opgap.configs.errors import SettingError
from opgap.tasks.engine.quantize.ranges import Recalibrated
from opgap.tasks.engine.quantize.weight_file import change_weights, load_weights, use_steps
from opgap.tasks.graphs.gaps import measure
from opgap.tasks.graphs.layers import quantized
from opgap.tasks.searches.cure.tuning import moments as watched
from opgap.tasks.searches.cure.tuning.changes import write_weights
from opgap.tasks.searches.cure.tuning.compensating import Compensation, in_groups
from opgap.tasks.searches.cure.tuning.idle_channels import lifted
from opgap.tasks.searches.cure.tuning.moments import Moments, is_layer, moments_of, watching
from opgap.tasks.searches.cure.tuning.regridding import Grid, regridded
from opgap.tasks.searches.cure.tuning.rescaling import by_activations, by_weights, rescale
from tests.models import uneven


def observed(model, x):
    module = torch.export.export(model, (x,)).module(check_guards=False).requires_grad_(False)
    moments = moments_of([*filter(is_layer, module.graph.nodes)])
    with watching(module, moments, Moments.add):
        module(x)
    return module, moments


def correlated(rows, columns):
    return torch.randn(rows, 8) @ torch.randn(8, columns) + torch.randn(rows, columns) / 4


@pytest.mark.parametrize("widest", [4608, 32])
def test_compensated_rounding_beats_torchaos_on_inputs_that_it_never_saw(monkeypatch, widest):
    monkeypatch.setattr(watched, "_WIDEST", widest)
    torch.manual_seed(0)
    layer, (seen, unseen) = nn.Linear(128, 48), correlated(2000, 128).chunk(2)
    (moments,), weight = observed(layer, seen)[1].values(), layer.weight.detach()
    steps, scales = in_groups(weight, 4, 32, Compensation.of(moments.products))
    assert (steps.min(), steps.max(), scales.equal(scales.bfloat16().float())) == (-8, 7, True)
    ours, usual = steps * scales.repeat_interleave(32, 1), quantized(weight, "linear", 4, 32)
    tuned, nearest = (
        measure(unseen @ weight.T, unseen @ it.T) for it in (ours, usual.dequantize())
    )
    assert tuned.sqnr_db > nearest.sqnr_db + 3


def test_an_embeddings_scales_beat_its_largest_values():
    torch.manual_seed(0)
    table = torch.randn(64, 64)
    steps, scales = in_groups(table, 4, 32, None)
    usual = measure(table, quantized(table, "embedding", 4, 32).dequantize())
    assert measure(table, steps * scales.repeat_interleave(32, 1)).sqnr_db > usual.sqnr_db + 0.5


@pytest.mark.parametrize("rule", [by_weights, by_activations(0.5)])
@pytest.mark.parametrize(
    ("build", "changed"),
    [
        (uneven.gated, {"norm", "gate", "up", "down"}),
        (uneven.separable, {"1", "3", "4", "6"}),
        (uneven.with_a_residual, set()),
    ],
)
def test_rescaling_changes_what_it_can_fold_and_no_output(build, changed, rule):
    model, (x,) = build()
    module, moments = observed(model, x)
    right, changes = model(x), rescale(module, moments, rule)
    assert {name.partition(".")[0] for name, _ in changes.factors} == changed
    change_weights(module, vars(changes))
    assert measure(right, module(x)).sqnr_db > 110
    assert model(x).equal(right)
    again = observed(module, x)[1]
    for ours, fresh in zip(moments.values(), again.values(), strict=True):
        torch.testing.assert_close(ours.peaks, fresh.peaks)
        torch.testing.assert_close(ours.squares, fresh.squares)


@settings(max_examples=12)
@given(
    st.sampled_from([1, 2, 8]), st.integers(1, 3), st.integers(1, 2), st.booleans(), st.booleans()
)
def test_regridded_weights_keep_their_scales_and_lose_less(
    groups, kernel, axes, has_bias, is_alone
):
    torch.manual_seed(0)
    kind = getattr(nn, f"Conv{axes}d")
    layer, x = kind(8, 16, kernel + 1, groups=groups, bias=has_bias), torch.rand(64, 8, *[9] * axes)
    module, moments = observed(layer, x)
    ((node, seen),), weights = moments.items(), module.state_dict()

    def scales_of(weight):
        peaks = weight.abs().flatten(1).amax(1)
        return (peaks if is_alone else peaks.max()).reshape(-1, *[1] * (axes + 1)) / 127

    def level_db(values):
        scales = scales_of(values["weight"])
        rounded = {**values, "weight": (values["weight"] / scales).round() * scales}
        return measure(layer(x), torch.func.functional_call(layer, rounded, x)).sqnr_db

    grid = Grid(weights["weight"], scales_of(weights["weight"]).flatten(), -127, 127)
    values = regridded(node, weights, grid, seen)
    assert scales_of(values["weight"]).equal(scales_of(weights["weight"]))
    assert level_db(values) > level_db(weights) + (2 if has_bias else -0.1)


def test_a_file_fits_only_the_weights_that_it_was_made_for(tmp_path):
    model, (x,) = uneven.gated()
    module, moments = observed(model, x)
    changes = rescale(module, moments, by_weights)
    write_weights(file := tmp_path / "w.pt", {"forward": changes.content(module.state_dict())})
    load_weights(module, file)
    with pytest.raises(SettingError, match="made for other weights"):
        load_weights(module, file)
    for content in (b"", b"text"):
        (other := tmp_path / f"{len(content)}.pt").write_bytes(content)
        with pytest.raises(SettingError, match="is no file of weights"):
            load_weights(module, other)


def test_an_idle_channel_gets_room_for_its_bias_and_hardly_changes():
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Conv2d(4, 6, 3), nn.BatchNorm2d(6)).eval(), torch.randn(4, 4, 8, 8)
    model[1].weight.data[2], model[1].bias.data[2] = 1e-7, 3
    module, moments = observed(model, x)
    ((layer, seen),) = moments.items()
    values = lifted(layer, module.state_dict(), seen)
    assert (values["0.weight"] != model[0].weight).flatten(1).sum(1).tolist() == [0, 0, 1, 0, 0, 0]
    step = values["0.weight"][2].abs().max() * 1e-7 / 127 * x.abs().max() / 2**16
    assert 2**29 < 3 / step < 2**31
    change_weights(module, {"values": values})
    assert measure(model(x), module(x)).sqnr_db > 45


def test_a_method_of_any_name_gets_its_weights_and_several_need_a_name(tmp_path):
    layer, changes = nn.Linear(2, 2), {"values": {"bias": torch.ones(2)}}
    write_weights(file := tmp_path / "w.pt", {"decoder": changes})
    load_weights(layer, file)
    assert layer.bias.tolist() == [1, 1]
    write_weights(file, {"encoder": {}, "decoder": changes})
    with pytest.raises(SettingError, match="for the methods encoder, decoder"):
        load_weights(layer, file)


def test_the_steps_of_a_tied_table_reach_the_head_under_its_other_name(tmp_path):
    model = nn.Sequential(nn.Embedding(4, 32), nn.Linear(32, 4, bias=False))
    model[1].weight = model[0].weight
    steps = torch.ones(4, 32, dtype=torch.int8), torch.full((4, 1), 0.5)
    changes = {"steps": {("0.weight", "linear", 4, 32): steps}}
    write_weights(file := tmp_path / "w.pt", {"forward": changes})
    loaded = load_weights(model, file)
    ao.quantize_(model, ao.Int8DynamicActivationIntxWeightConfig(torch.int4, ao.PerGroup(32)))
    use_steps(model, loaded)
    assert model[1].weight.dequantize().unique().tolist() == [0.5]


@pytest.mark.parametrize(("is_also_returned", "low"), [(False, -3), (True, -50)])
def test_a_calibration_spends_no_steps_where_the_only_reader_is_flat(is_also_returned, low):
    from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xnnpack
    from torchao.quantization.pt2e.quantize_pt2e import prepare_pt2e

    class Model(nn.Module):
        def forward(self, x):
            return nn.functional.hardswish(y := x + x), *[y] * is_also_returned

    x = torch.linspace(-25, 25, 101)
    stock = xnnpack.XNNPACKQuantizer().set_global(xnnpack.get_symmetric_quantization_config())
    module = torch.export.export(Model(), (x,)).module(check_guards=False)
    module = prepare_pt2e(module, Recalibrated(stock, "min_max"))
    assert module(x)[0].equal(Model()(x)[0])
    ranges = {(float(it.min_val), float(it.max_val)) for it in module.children()}
    assert ranges == {(-25, 25), (low, 50)}
