"""Vulkan's real partitioner always, and its real runtime where there is one."""

import copy

import pyarrow.parquet as pq
import pytest
import torch
from executorch.backends.vulkan.partitioner.vulkan_partitioner import VulkanPartitioner
from executorch.backends.vulkan.serialization.vulkan_graph_schema import SymInt
from executorch.exir import schema

from opgap.tasks.backends.base import load_backend
from opgap.tasks.backends.vulkan.readback import BorderMismatch, read_delegates
from opgap.tasks.backends.vulkan.target import VulkanTarget
from tests.helpers import NEEDS_VULKAN, stored_values
from tests.models import sized


@pytest.fixture(scope="module")
def backend():
    return load_backend(VulkanTarget.model_validate({"backend": "vulkan"}), is_dynamic=True)


@pytest.fixture(scope="module")
def relayed(backend):
    rows = torch.export.Dim("rows", min=2, max=7)
    program = torch.export.export(*sized.relay(), dynamic_shapes=({0: rows},))
    lowered = backend.to_executorch(
        backend.to_edge(program, backend.run_step("partitioner", program))
    )
    return list(read_delegates(lowered.executorch_program))


def test_a_symint_leaves_one_delegate_and_enters_the_next(relayed):
    first, second = relayed
    assert any(isinstance(value, SymInt) for value in first.outputs)
    assert any(isinstance(value, SymInt) for value in second.inputs)


def test_a_call_with_other_values_than_the_delegate_declares_is_caught(relayed):
    def complaint(change):
        delegate = copy.deepcopy(relayed[1])
        change(delegate.arguments)
        return next(delegate.mismatches(), None)

    def tensor(arguments):
        return next(value for value in arguments if isinstance(value, schema.Tensor))

    assert complaint(lambda arguments: None) is None
    assert "is called with" in complaint(list.pop)
    assert "inside, and" in complaint(list.reverse)
    assert "14, 2, 1] outside" in complaint(lambda arguments: tensor(arguments).sizes.append(1))
    long = schema.ScalarType.LONG
    assert "int64" in complaint(lambda arguments: setattr(tensor(arguments), "scalar_type", long))


def test_the_stock_delegate_of_a_mutated_buffer_is_refused_before_it_runs(backend):
    edge = backend.to_edge(torch.export.export(*sized.accumulating()), VulkanPartitioner())
    with pytest.raises(BorderMismatch, match=r"3 output\(s\), and is called with 3"):
        backend.to_executorch(edge)


def test_without_a_runtime_it_is_lowered_with_reasons_and_not_run(sweep, monkeypatch):
    monkeypatch.delenv("OPGAP_VULKAN_RUNTIME", raising=False)
    (cell,) = sweep([sized.entry("relay")], ["vulkan-fp16"]).cells
    assert (cell.verdict, cell.ran_on, cell.partitions) == ("not_run", None, 2)
    assert "OPGAP_VULKAN_RUNTIME" in cell.not_run_reason
    assert cell.program_bytes
    (refused,) = (
        row for row in pq.read_table(cell.files.plan).to_pylist() if row["partition"] is None
    )
    assert "cumsum" in refused["op"]
    assert "no operator implementation" in refused["reason"]


@NEEDS_VULKAN
def test_on_the_real_runtime_a_fault_is_blamed_and_a_relayed_symint_is_right(sweep):
    models = ["tests.models.cases:truncating_division", sized.entry("relay")]
    division, relay = sweep(models, [{"backend": "vulkan", "driver": "lavapipe"}]).cells
    assert [(it.ops, it.modules) for it in division.culprits] == [
        (("aten.div.Tensor_mode",), ("1",))
    ]
    assert "llvmpipe" in division.driver
    assert {size.verdict for size in relay.sizes} == {"pass"}
    for size in relay.sizes:
        (output,) = stored_values(relay.files.device, "output", sample=size.samples[0])
        assert len(output[0]) == 2 * size.dims["n"]
