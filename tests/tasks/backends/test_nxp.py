"""NXP's real quantizer, partitioner and converter, with the IR on LiteRT."""

import pyarrow.parquet as pq
import pytest
import torch
from executorch.exir import to_edge
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

from opgap.tasks.compat.nxp_sdk import describe_target_without_sdk
from opgap.tasks.graphs.gaps import measure
from tests.helpers import eager_model, opgap_command, stored_values
from tests.models import misleading

IDLE = "only_views", "only_unit_pool", "only_inverse_permutes"


@pytest.fixture(scope="module")
def neutron(sweep):
    cases = [f"tests.models.cases:{name}" for name in (*IDLE, "gated_product", "healthy")]
    shapes = [f"tests.models.shapes:{name}" for name in ("idle_between_convs", "rewritten_by_nxp")]
    clipped = "tests.models.misleading:linear_then_tanh"
    return sweep([*cases, *shapes, clipped], ["nxp-int8"], name="neutron")


@pytest.mark.parametrize("model", IDLE)
def test_a_model_of_no_ops_delegates_nothing_and_says_why(neutron, model):
    cell = neutron.cell(f"{model}/nxp-int8")
    assert (cell.verdict, cell.ran_on, cell.undelegated) == ("pass", "host", True)
    assert "computes nothing" in " ".join(cell.warnings)
    plan = pq.read_table(cell.files.plan).to_pylist()
    assert all(row["partition"] is None and row["reason"] for row in plan)
    # NXP's partitioner finds the views by itself, and misses the other two.
    assert cell.differs_from_stock == (model != "only_views")


def test_the_same_operators_between_two_convolutions_are_delegated(neutron):
    cell = neutron.cell("idle_between_convs/nxp-int8")
    assert (cell.verdict, cell.partitions, cell.differs_from_stock, cell.warnings) == (
        "pass",
        1,
        False,
        (),
    )
    own = [row for row in pq.read_table(cell.files.plan).to_pylist() if not row["inserted"]]
    assert {row["partition"] for row in own} == {0}
    assert {row["no_op"] for row in own} >= {"view", "unit pool", "cancelled permute"}


def test_the_ir_is_measured_in_full_and_is_not_offered_as_a_program(neutron):
    cell = neutron.cell("rewritten_by_nxp/nxp-int8")
    assert (cell.verdict, cell.ran_on, cell.taps_faithful) == ("pass", "ir", True)
    assert (cell.files.program, cell.program_bytes, cell.latency_ms) == (None, None, None)
    assert cell.operators.measured == cell.operators.total > cell.operators.delegated
    rows = [row for row in neutron.gaps(cell.name).to_pylist() if row["status"] == "measured"]
    assert not any(row["beyond_rounding"] for row in rows)
    assert min(row["accumulated_sqnr_db"] for row in rows) > 25
    # The quantizer's passes replace these by nodes that carry no trace of them.
    plan = pq.read_table(cell.files.plan).to_pylist()
    convolutions = [row for row in plan if "convolution" in row["op"]]
    assert [(row["debug_handle"], row["inserted"]) for row in convolutions] == [
        (1, False),
        (1, False),
        (4, False),
    ]
    on_device, in_float = (
        neutron.tensor(cell.name, 1, side=side) for side in ("device", "reference")
    )
    assert on_device.shape == in_float.shape == (1, 16, 6, 5)
    assert abs(on_device - in_float).max() < 0.05


def test_the_gated_product_is_blamed_on_its_quantization(neutron):
    cell = neutron.cell("gated_product/nxp-int8")
    assert (cell.verdict, round(cell.sqnr_db, 1)) == ("gap", 1.5)
    assert [(culprit.ops, culprit.cause) for culprit in cell.culprits] == [
        (("aten.mul.Tensor",), "quantization")
    ]


def test_a_sigmoid_whose_input_gets_its_output_range_is_a_backend_fault(neutron):
    cell = neutron.cell("healthy/nxp-int8")
    assert (cell.verdict, round(cell.sqnr_db, 1)) == ("gap", 10.6)
    assert [(culprit.modules, culprit.cause) for culprit in cell.culprits] == [
        (("0", "1"), "backend")
    ]


def test_a_tanh_after_a_linear_is_clipped_by_nxps_own_edge_pass(neutron):
    cell = neutron.cell("linear_then_tanh/nxp-int8")
    assert [(it.modules, it.cause) for it in cell.culprits] == [(("0", "1"), "backend")]
    (linear, _), (x,) = eager_model(misleading.linear_then_tanh)
    (on_ir,) = torch.tensor(stored_values(cell.files.device, "output"))
    assert measure(linear(x).clamp(-1, 1).tanh(), on_ir).sqnr_db > 35

    describe_target_without_sdk()
    from executorch.backends.nxp.edge_passes.neutron_edge_pass_manager import NeutronEdgePassManager

    from opgap.tasks.backends.nxp.steps import make_quantizer

    module = torch.export.export(torch.nn.Sequential(linear, torch.nn.Tanh()), (x,)).module()
    observed = prepare_pt2e(module, make_quantizer("imxrt700"))
    observed(x)
    edge = to_edge(torch.export.export(convert_pt2e(observed), (x,)))
    before = edge.exported_program().module()(x)
    after = edge.transform(NeutronEdgePassManager()).exported_program().module()(x)
    assert measure(linear(x).tanh(), before).sqnr_db > 35
    assert (after - on_ir).abs().max() <= 1 / 128


def test_show_prints_the_plan(neutron, store):
    shown = opgap_command(
        "show", neutron.id, "only_unit_pool/nxp-int8", "--plan", "--store", store, COLUMNS=200
    )
    assert (
        "its partition computes nothing (unit pool) (rule needs_compute, round 1)" in shown.stdout
    )
    assert "0 partition(s), 0 of 1 compute nodes delegated (0%), 0 border bytes" in shown.stdout
