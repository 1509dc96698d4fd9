"""Crashes, and faults that taps hide, traced by lowering pieces of the model."""

import pytest

from tests.helpers import plug_in, query
from tests.planting import PlantedTarget

pytestmark = pytest.mark.system

PLANTS = {
    "two crashes": {"modules": ["middle", "right"], "fault": "segfault"},
    "together": {"modules": ["left", "last"], "fault": "together"},
}


def blamed(cell):
    return [(culprit.modules, culprit.cause) for culprit in cell.culprits]


@pytest.fixture(scope="module")
def planted(sweep, tmp_path_factory):
    targets = [{"name": name, "backend": "planted", **plant} for name, plant in PLANTS.items()]
    store = tmp_path_factory.mktemp("planted")
    with pytest.MonkeyPatch.context() as patch:
        plug_in(patch, "planted", PlantedTarget)
        run = sweep(["tests.planting:forked"], targets, store=store, search_s=600)
        again = sweep(["tests.planting:forked"], targets[:1], store=store, search_s=1e-6)
        late = sweep(
            ["tests.planting:forked"],
            [{**targets[0], "modules": ["last"]}],
            store=store,
            search_s=1e-6,
        )
    return {
        **{cell.target: cell for cell in run.cells},
        "again": again.cells[0],
        "late": late.cells[0],
    }


def test_each_of_two_segfaults_is_found_in_about_log_n_trials(planted):
    cell = planted["two crashes"]
    assert (cell.verdict, "SIGSEGV" in cell.error.message) == ("error", True)
    assert blamed(cell) == [(("middle",), "crash"), (("right",), "crash")]
    assert len(cell.trials) <= 2 * 5


def test_a_finished_search_is_reused_and_one_out_of_time_says_so(planted):
    assert planted["again"].culprits == planted["two crashes"].culprits
    assert (planted["late"].verdict, planted["late"].culprits) == ("error", ())
    assert any("'search_s'" in warning for warning in planted["late"].warnings)


def test_operators_that_are_wrong_only_together_are_found_without_taps(planted):
    cell = planted["together"]
    assert (cell.verdict, cell.taps_faithful) == ("gap", False)
    assert blamed(cell) == [(("left", "last"), "interaction")]


def test_a_search_is_a_task_of_its_own_after_the_stage_that_failed(server, crashes):
    task_runs = {it["name"]: it for it in query(server, "task_runs", crashes.report.flow_run_id)}
    failed, search = (
        task_runs[f"prelu_on_sequence/xnnpack-fp32 {it}"] for it in ("lower", "crash")
    )
    assert (failed["state_type"], search["state_type"]) == ("FAILED", "COMPLETED")
    assert [link["id"] for link in search["task_inputs"]["work"]] == [failed["id"]]


def test_real_crashes_name_their_operator_and_the_layout_that_it_needs(crashes):
    prelu, grey = crashes.cells
    assert (prelu.error.stage, grey.error.stage) == ("lower", "execute")
    assert [culprit.ops for culprit in prelu.culprits] == [("aten.prelu.default",)]
    assert blamed(grey) == [(("0",), "crash")]
    assert "channels_last" in grey.culprits[0].finding


def test_in_a_model_that_repeats_itself_one_operator_of_each_kind_is_tried_first(sweep):
    (cell,) = sweep(
        ["tests.models.cases:prelu_twice_among_many"], ["xnnpack-fp32"], search_s=600
    ).cells
    assert blamed(cell) == [(("15",), "crash"), (("31",), "crash")]
    # The last shows that the rest works.
    assert [len(it.handles) for it in cell.trials if len(it.handles) > 3] == [38]


def test_the_operator_that_the_backend_raised_at_is_tried_first(crashes):
    trials = [(it.handles, it.outcome) for it in crashes.cells[0].trials]
    assert trials == [((2,), "fails"), ((1, 3), "works")]
