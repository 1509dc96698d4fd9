"""The real QNN backend, on Qualcomm's emulator."""

import json
import os
from collections import Counter
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from executorch.devtools import Inspector
from executorch.runtime import Runtime

from opgap.tasks.backends.qnn.sdk import load_libraries
from opgap.tasks.backends.qnn.target import QnnTarget
from tests.helpers import (
    eager_model,
    import_dump,
    opgap_command,
    plug_in,
    rerun,
    run_plainly,
    shipped_bytes,
    write_sweep,
)
from tests.models import cases as models
from tests.tasks.backends.untappable import UntappableTarget

SHAPES = "tests.models.shapes"
ONE_ON_CPU = {"keep_on_cpu": {"modules": "second"}}


def rows_of(path):
    return pq.read_table(path).to_pylist()


@pytest.fixture(scope="module")
def half(sweep):
    cases = [f"tests.models.cases:{name}" for name in ("healthy", "ceil_mode_pool")]
    shapes = [f"{SHAPES}:{name}" for name in ("overflowing_unseen", "attending")]
    return sweep([*cases, *shapes, "tests.models.misleading:volume_pool"], ["qnn-fp16"])


@pytest.fixture(scope="module")
def ranking(sweep):
    targets = [
        {"name": "dump", "backend": "qnn", "capture": "dump", "devtools": True},
        {
            "name": "taps",
            "backend": "qnn",
            "precision": "16a8w",
            "rules": ONE_ON_CPU,
            "devtools": True,
        },
        {
            "name": "split",
            "backend": "qnn",
            "precision": "16a8w",
            "rules": ONE_ON_CPU,
            "capture": "dump",
        },
    ]
    return sweep([f"{SHAPES}:ranking"], targets)


def test_a_healthy_model_passes_on_the_emulator(half):
    cell = half.cell("healthy/qnn-fp16")
    assert (cell.verdict, round(cell.sqnr_db), cell.ran_on, cell.warnings) == (
        "pass",
        48,
        "emulator",
        (),
    )
    assert (cell.operators.measured, cell.operators.delegated, cell.captured_by) == (7, 7, "taps")
    assert ("SM8650" in cell.device, cell.latency_ms, cell.differs_from_stock) == (
        True,
        None,
        False,
    )


def test_the_shipped_outputs_are_those_of_qualcomms_own_entry_point(half):
    with mock.patch.dict(os.environ):
        load_libraries()
        from executorch.backends.qualcomm.serialization.qc_schema import QcomChipset
        from executorch.backends.qualcomm.utils import utils

        module, inputs = eager_model(models.healthy)
        options = utils.generate_htp_compiler_spec(use_fp16=True)
        specs = utils.generate_qnn_executorch_compiler_spec(QcomChipset.SM8650, options)
        with torch.backends.mkldnn.flags(enabled=torch.backends.mkldnn.enabled):
            program = utils.to_edge_transform_and_lower_to_qnn(
                module, inputs, specs
            ).to_executorch()
        outputs = Runtime.get().load_program(program.buffer).load_method("forward").execute(inputs)
    assert [output.numpy().tobytes() for output in outputs] == shipped_bytes(
        half.cell("healthy/qnn-fp16")
    )


def test_the_dump_takes_over_when_taps_break_the_program(sweep, monkeypatch):
    plug_in(monkeypatch, "qnn", UntappableTarget)
    run = sweep(["tests.models.cases:ceil_mode_pool"], ["qnn-fp16"])
    (cell,) = run.cells
    assert (cell.captured_by, cell.taps_faithful, cell.operators.measured) == ("dump", True, 5)
    assert [culprit.modules for culprit in cell.culprits] == [("3",)]


def test_the_pool_in_ceil_mode_is_blamed(half):
    cell = half.cell("ceil_mode_pool/qnn-fp16")
    assert (cell.verdict, round(cell.sqnr_db, 1)) == ("gap", 2.2)
    assert [(culprit.modules, culprit.cause) for culprit in cell.culprits] == [(("3",), "backend")]


def test_a_wrong_shape_is_a_gap_with_no_talk_of_a_missing_dump(half):
    cell = half.cell("volume_pool/qnn-fp16")
    assert (cell.verdict, "should be [1, 2, 2, 3, 4]" in cell.outputs[0].problem) == ("gap", True)
    assert "KeyError" not in " ".join(cell.warnings)


@pytest.mark.parametrize("precision", ["8a8w", "16a8w"])
def test_only_a_coarser_precision_is_told_to_try_16a8w(precision):
    advice = QnnTarget(backend="qnn", name="qnn", precision=precision).how_to_keep_in_float
    assert ("qnn-16a8w" in advice) == (precision == "8a8w")


def test_an_overflow_is_named_with_its_value_though_the_outputs_stay_finite(half):
    cell = half.cell("overflowing_unseen/qnn-fp16")
    assert (cell.verdict, cell.sqnr_db is not None) == ("gap", True)
    (culprit,) = cell.culprits
    assert (culprit.modules, culprit.cause, culprit.overflow_value) == (
        ("0",),
        "overflow",
        600 * 600,
    )


@pytest.mark.parametrize("precision", ["fp16", "8a8w"])
def test_the_nodes_of_attention_get_their_parent_back_and_gaps_of_their_own(
    half, sweep, store, precision
):
    run = half if precision == "fp16" else sweep([f"{SHAPES}:attending"], ["qnn-8a8w"])
    cell = run.cell(f"attending/qnn-{precision}")
    assert (cell.verdict, cell.operators.measured, cell.operators.delegated) == ("pass", 3, 3)
    inside = [
        row for row in rows_of(cell.files.plan) if "bmm" in row["op"] or "softmax" in row["op"]
    ]
    assert [(row["debug_handle"], row["inserted"]) for row in inside] == [(2, False)] * 3
    gaps = {row["node_id"]: row["local_sqnr_db"] for row in rows_of(cell.files.nodes)}
    assert all(25 < gaps[row["node_id"]] < 200 for row in inside)
    stored = {row["node_id"] for row in rows_of(cell.files.node_tensors) if row["kind"] == "node"}
    assert stored == gaps.keys()
    shown = opgap_command(
        "show", run.id, cell.name, "--nodes", 2, "--store", store, COLUMNS=200
    ).stdout
    assert f"{gaps[inside[0]['node_id']]:.1f}" in next(
        line for line in shown.splitlines() if "bmm" in line
    )


def test_handles_follow_the_rules_and_join_those_of_qnns_own_dump(ranking):
    cell = ranking.cell("ranking/dump")
    plan = {row["node_id"]: row for row in rows_of(cell.files.plan)}
    ops = {row["debug_handle"]: row["op"] for row in rows_of(cell.files.handles)}
    assert len(plan) == pq.read_metadata(cell.files.plan).num_rows
    assert all(row["debug_handle"] in ops for row in plan.values())
    getitems = [row for row in plan.values() if row["op"] == "getitem"]
    assert len(getitems) == 2
    for row in getitems:
        source = plan[row["inputs"][0]]
        assert (row["debug_handle"], row["et_debug_handle"]) == (
            source["debug_handle"],
            source["et_debug_handle"],
        )
    own = Counter(row["et_debug_handle"] for row in plan.values() if row not in getitems)
    assert set(own.values()) == {1}
    inspector = Inspector(
        cell.files.etdump, etrecord=cell.files.etrecord, debug_buffer_path=cell.files.debug_buffer
    )
    events = [event for block in inspector.event_blocks for event in block.events]
    parents = {}
    for event in (event for event in events if "@" in event.name and event.debug_handles):
        if row := plan.get(event.name.removeprefix("output_").partition("@")[0]):
            assert event.debug_handles in ([row["et_debug_handle"]], (row["et_debug_handle"],))
            parents[row["op"]] = ops[row["debug_handle"]]
    assert parents["aten.sigmoid.default"] == parents["aten.mul.Tensor"] == "aten.silu.default"
    assert parents["aten.index.Tensor"] == "aten.index.Tensor"
    topk = next(handle for handle, op in ops.items() if "topk" in op)
    dumped = {
        event.name: event.debug_data[0]
        for event in events
        if "topk" in event.name and event.debug_data
    }
    for index in (0, 1):
        (tensor,) = [value for name, value in dumped.items() if name.endswith(f"@{index}")]
        assert ranking.tensor(cell.name, topk, output_index=index).tolist() == tensor.tolist()


@pytest.mark.parametrize("target", ["dump", "taps", "split"])
def test_every_operator_is_measured_also_with_a_convolution_on_the_cpu(ranking, target):
    cell = ranking.cell(f"ranking/{target}")
    assert (cell.verdict, cell.taps_faithful, cell.warnings) == ("pass", True, ())
    assert cell.captured_by == ("taps" if target == "taps" else "dump")
    assert cell.operators.model_dump() == {
        "total": 8,
        "measured": 8,
        "delegated": 8 if target == "dump" else 7,
    }
    measured = [row for row in rows_of(cell.files.gaps) if row["status"] == "measured"]
    assert min(row["accumulated_sqnr_db"] for row in measured) > 35


def test_the_dump_gives_the_tensors_that_taps_give(ranking):
    for handle in range(2, 9):
        tapped, dumped = (
            ranking.tensor(f"ranking/{it}", handle, dequantize=False) for it in ("taps", "split")
        )
        np.testing.assert_array_equal(tapped, dumped)


@pytest.mark.parametrize("target", ["dump", "taps"])
def test_a_qnn_dump_can_be_imported_without_knowing_its_layouts(ranking, store, target):
    files = ranking.cell(f"ranking/{target}").files
    cell = import_dump(store, (files.etrecord, files.etdump, files.debug_buffer))
    assert (cell.verdict, cell.ran_on) == ("pass", "device")
    assert cell.operators.measured == cell.operators.total >= 7
    measured = [row for row in rows_of(cell.files.gaps) if row["status"] == "measured"]
    assert len(measured) >= 8
    assert not any(row["beyond_rounding"] for row in measured)


def test_without_qualcomms_libraries_a_cell_is_not_run_until_a_rerun_finds_them(
    store, tmp_path, monkeypatch
):

    monkeypatch.setenv("QNN_SDK_ROOT", str(tmp_path))
    run = run_plainly(
        store, sweep_file=str(write_sweep(tmp_path, [f"{SHAPES}:tiny"], ["qnn-fp16"]))
    )
    (cell,) = run.cells
    assert (cell.verdict, cell.error, cell.stages["partition"]) == ("not_run", None, "skipped")
    assert "pip install 'opgap[qnn]'" in cell.not_run_reason
    assert run.report.failing_cells(strict=True) == [cell]
    monkeypatch.setenv("QNN_SDK_ROOT", "")
    (cell,) = rerun(store, run.id).cells
    assert (cell.verdict, cell.stages["export"]) == ("pass", "cached")
    assert Path(cell.files.program).is_file()


@pytest.mark.system
def test_doctor_tries_each_backend_and_names_the_mend(tmp_path):
    done = opgap_command("doctor", "--json", QNN_SDK_ROOT=tmp_path, OPGAP_VULKAN_RUNTIME=None)
    found = {backend.pop("backend"): backend for backend in json.loads(done.stdout)["backends"]}
    assert {name: backend["ran_on"] for name, backend in found.items()} == {
        "portable": "host",
        "xnnpack": "host",
        "qnn": None,
        "nxp": "ir",
        "vulkan": None,
        "tosa": "ir",
        "ethosu": "ir",
        "vgf": "emulator",
        "openvino": "host",
        "coreml": None,
    }
    assert not found["qnn"]["can_lower"]
    assert "pip install 'opgap[qnn]'" in found["qnn"]["mend"]
