"""One program, run at several sizes."""

import numpy as np
import pytest
import torch

from tests.helpers import plug_in, stored_values
from tests.models import sized
from tests.planting import PlantedTarget

LENGTHS = [2, 3, 4, 5, 6, 7, 8, 9, 23, 24]


def verdicts(cell):
    return {size.dims["length"]: size.verdict for size in cell.sizes}


@pytest.fixture(scope="module")
def lengths(sweep, tmp_path_factory):
    odd = {"name": "odd", "backend": "planted", "fault": "odd_sizes", "modules": ["squash"]}
    unruly = {"name": "unruly", "backend": "planted", "fault": "unruly"}
    with pytest.MonkeyPatch.context() as patch:
        plug_in(patch, "planted", PlantedTarget)
        store = tmp_path_factory.mktemp("sizes")
        whole = sweep([sized.entry("sequence")], ["xnnpack-int8", odd, unruly], store=store)
        listed = sweep([sized.entry("sequence", sizes=[4, 16])], [unruly], store=store)
    return {**{cell.target: cell for cell in whole.cells}, "listed": listed.cells[0]}


def test_bounds_example_and_awkward_sizes_each_get_a_verdict(lengths):
    cell = lengths["xnnpack-int8"]
    assert verdicts(cell) == dict.fromkeys(LENGTHS, "pass")
    assert cell.sqnr_db == min(size.sqnr_db for size in cell.sizes)
    assert (cell.operators.measured, cell.repeats_differ) == (cell.operators.total, False)
    assert cell.latency_ms > 0


def test_one_method_goes_large_small_large(lengths):
    ids = stored_values(lengths["xnnpack-int8"].files.inputs, "input", output_index=0)
    assert [len(row[0]) for row in ids[:4]] == [6, 24, 2, 24]
    assert ids[1] == ids[3]
    assert set(ids[1][0]) == set(ids[0][0])


def test_symbolic_integers_keep_their_handles_through_quantization(lengths):
    files = lengths["xnnpack-int8"].files
    for handle, factor in ((1, 1), (8, 4)):
        on_device = stored_values(files.device, "symbolic", debug_handle=handle)
        assert on_device == stored_values(files.reference, "symbolic", debug_handle=handle)
        assert sorted(set(on_device)) == [length * factor for length in LENGTHS]


def test_a_fault_at_odd_sizes_is_blamed_with_those_sizes(lengths):
    cell = lengths["odd"]
    assert verdicts(cell) == {length: ("pass", "gap")[length % 2] for length in LENGTHS}
    (culprit,) = cell.culprits
    assert (culprit.modules, culprit.cause) == (("squash",), "backend")
    assert [size["length"] for size in culprit.sizes] == [3, 5, 7, 9, 23]


def test_a_crash_at_one_size_leaves_the_others_their_verdicts(lengths):
    cell = lengths["unruly"]
    assert (cell.verdict, cell.error.stage) == ("error", "execute")
    assert "only at length=5" in cell.error.message
    assert verdicts(cell) == {**dict.fromkeys(LENGTHS, "pass"), 5: "error"}


def test_listed_sizes_replace_the_chosen_ones_and_still_catch_stale_state(lengths):
    cell = lengths["listed"]
    assert verdicts(cell) == {4: "pass", 6: "pass", 16: "gap"}
    assert any("wrong after a call at length=4" in warning for warning in cell.warnings)


@pytest.fixture(scope="module")
def files(sweep, tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    module, example = sized.pairs()
    half = torch.export.Dim("half", min=2, max=6)
    program = torch.export.export(module, example, dynamic_shapes=({0: 2 * half},))
    torch.export.save(program, folder / "pairs.pt2")
    for length in (10, 14):
        np.save(folder / f"{length}.npy", np.ones(length, "float32"))
    saved, ten = str(folder / "pairs.pt2"), str(folder / "10.npy")
    rows = [{"batch.rows": torch.ones(n, 2), "batch.lengths": torch.tensor([n])} for n in (3, 5)]
    for number, sample in enumerate(rows):
        torch.save(sample, folder / f"rows{number}.pt")
    real = {"inputs": [str(folder / f"rows{number}.pt") for number in (0, 1)], "sizes": [3, 5]}
    models = [
        sized.entry("gathering", dims={"n": [2, 6]}, shapes={"batch.rows": ["n", 2]}, **real),
        {"source": saved, "inputs": ten},
        {"name": "long", "source": saved, "inputs": str(folder / "14.npy")},
        {"name": "listed", "source": saved, "sizes": [7]},
        sized.entry("pairs", name="uneven", dims={"n": [4, 12]}, shapes={"input": ["n"]}),
    ]
    return {cell.model: cell for cell in sweep(models, ["portable-fp32"]).cells}


def test_a_pt2_brings_its_own_sizes_and_a_real_sample_keeps_its(files):
    cell = files["pairs"]
    assert [(size.dims, size.verdict) for size in cell.sizes] == [
        ({"input.0": half}, "pass") for half in range(2, 7)
    ]
    assert stored_values(cell.files.inputs, "input", sample=0) == [[1.0] * 10]


def test_real_samples_serve_for_the_listed_sizes_of_a_dataclass_argument(files):
    cell = files["gathering"]
    assert [(size.dims["n"], size.verdict) for size in cell.sizes] == [(3, "pass"), (5, "pass")]


@pytest.mark.parametrize(
    ("model", "words"),
    [("long", "takes [4..12 by 2]"), ("listed", "outside its bounds"), ("uneven", "'dims'")],
)
def test_a_size_that_cannot_run_never_reaches_the_runtime(files, model, words):
    assert files[model].error.stage == "export"
    assert words in files[model].error.message


def test_a_static_backend_says_so_and_gets_a_program_for_each_size(sweep):
    (cell,) = sweep([sized.entry("prefix", sizes=[2, 5])], ["qnn-fp16"]).cells
    assert {size.dims["n"]: size.verdict for size in cell.sizes} == {
        2: "pass",
        3: "not_run",
        5: "pass",
    }
    assert (cell.ran_on, cell.operators.delegated) == ("emulator", cell.operators.total)
    assert any("QNN cannot do dynamic shapes" in warning for warning in cell.warnings)
