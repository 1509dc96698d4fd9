"""opgap beside ExecuTorch's own Inspector, and on the files that a user's own script writes."""

import copy
import json

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.devtools import Inspector, generate_etrecord
from executorch.devtools.etrecord import parse_etrecord
from executorch.devtools.inspector._inspector_utils import propagate_back_debug_handle
from executorch.devtools.inspector._intermediate_output_capturer import IntermediateOutputCapturer
from executorch.exir import to_edge, to_edge_transform_and_lower
from executorch.runtime import Runtime

from tests.helpers import eager_model, import_dump, opgap_command
from tests.models import cases as models


@pytest.fixture(scope="module")
def recorded(sweep):
    cases = [f"tests.models.cases:{name}" for name in ("healthy", "wrapped_index")]
    return sweep(cases, [{"backend": "portable", "devtools": True}])


def measured_rows(run, cell):
    return [row for row in run.gaps(cell.name).to_pylist() if row["status"] == "measured"]


@pytest.mark.parametrize("model", ["healthy", "wrapped_index"])
def test_the_reference_tensors_are_those_of_executorchs_capturer(recorded, model):
    cell = recorded.cell(f"{model}/portable-fp32")
    record = parse_etrecord(cell.files.etrecord)
    torch.set_num_threads(1)
    program = record.exported_program
    assert propagate_back_debug_handle(program, record.export_graph_id, record.edge_dialect_program)
    capturer = IntermediateOutputCapturer(program.module())
    theirs = capturer.run_and_capture(*record._representative_inputs)
    rows = measured_rows(recorded, cell)
    assert len(rows) == cell.operators.total
    for row in rows:
        value = theirs[(row["et_debug_handles"][-1],)]
        value = value[0] if isinstance(value, list) else value
        np.testing.assert_array_equal(
            recorded.tensor(cell.name, row["debug_handle"], side="reference"), value
        )


@pytest.mark.parametrize("model", ["healthy", "wrapped_index"])
def test_the_accumulated_gaps_are_those_of_the_inspector(recorded, model):
    cell = recorded.cell(f"{model}/portable-fp32")
    files = cell.files
    inspector = Inspector(
        files.etdump, etrecord=files.etrecord, debug_buffer_path=files.debug_buffer
    )
    theirs = inspector.calculate_numeric_gap("MSE", reference_graph="edge_dialect_exported_program")
    handles = {row["node_id"]: row["debug_handle"] for row in pq.read_table(files.plan).to_pylist()}
    by_handle = {
        row["debug_handle"]: row["accumulated_mse"] for row in measured_rows(recorded, cell)
    }
    ours = [by_handle[handles[names[-1]]] for names in theirs["aot_ops"]]
    assert len(ours) >= 4
    assert [gaps[0] for gaps in theirs["gap"]] == pytest.approx(ours, rel=1e-3, abs=1e-12)
    assert max(ours) > (1 if model == "wrapped_index" else 0)


def capture(folder, program, inputs):
    loaded = Runtime.get().load_program(
        program.buffer, enable_etdump=True, debug_buffer_size=1 << 20
    )
    loaded.load_method("forward").execute(inputs)
    files = [str(folder / name) for name in ("model.etrecord", "model.etdp", "buffer.bin")]
    loaded.write_etdump_result_to_file(*files[1:])
    return files


def test_an_imported_dump_blames_as_closely_as_its_delegate_lets_it(store, tmp_path):
    module, inputs = eager_model(models.fractional_resize)
    module.insert(3, models.Apply(torch.erf))
    program = to_edge_transform_and_lower(
        torch.export.export(module, inputs),
        partitioner=[XnnpackPartitioner()],
        generate_etrecord=True,
    ).to_executorch()
    files = capture(tmp_path, program, inputs)
    record = program.get_etrecord()
    record.update_representative_inputs(inputs)
    record.save(files[0])
    cell = import_dump(store, files)
    assert (cell.verdict, cell.ran_on, cell.captured_by, cell.partitions) == (
        "gap",
        "device",
        "dump",
        2,
    )
    assert cell.operators.model_dump() == {"total": 6, "measured": 6, "delegated": 5}
    assert [(culprit.modules, culprit.cause) for culprit in cell.culprits] == [
        (("4", "5"), "backend")
    ]


def test_a_record_of_only_the_edge_program_is_imported_with_the_devices_inputs(
    server, store, tmp_path
):
    module, example = eager_model(models.wrapped_index)
    edge = to_edge(torch.export.export(module, example))
    kept, inputs = copy.deepcopy(edge), (example[0].flip(1),)
    program = edge.to_executorch()
    files = capture(tmp_path, program, inputs)
    generate_etrecord(files[0], kept, program)
    np.save(tmp_path / "ids.npy", inputs[0].numpy())
    cell = import_dump(store, files, [str(tmp_path / "ids.npy")])
    assert [(culprit.ops[0].split(".")[1], culprit.modules) for culprit in cell.culprits] == [
        ("remainder", ("1",))
    ]
    (tmp_path / "buffer.bin").write_bytes(b"cut off")
    assert "too short" in import_dump(store, files, [str(tmp_path / "ids.npy")]).error.message


def test_the_command_imports_a_cells_own_files_and_names_the_same_culprit(recorded, store):
    cell = recorded.cell("wrapped_index/portable-fp32")
    files = cell.files.etrecord, cell.files.etdump, cell.files.debug_buffer
    done = opgap_command("import", *files, "--json", "--store", store)
    (imported,) = json.loads(done.stdout)["cells"]
    assert (done.returncode, imported["sqnr_db"], imported["taps_faithful"]) == (
        1,
        cell.sqnr_db,
        None,
    )
    assert [culprit["handles"] for culprit in imported["culprits"]] == [[*cell.culprits[0].handles]]


def test_files_in_the_wrong_order_are_refused_at_once(recorded, tmp_path):
    files = recorded.cells[0].files
    done = opgap_command("import", files.etdump, files.etrecord, files.debug_buffer, cwd=tmp_path)
    assert (done.returncode, "no ETRecord" in done.stderr) == (2, True)
    assert list(tmp_path.iterdir()) == []
