"""Crashes, and faults that taps hide, traced by lowering pieces of the model."""

import pytest

from opgap.configs.targets import BACKENDS
from tests.planting import PlantedTarget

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
        patch.setitem(BACKENDS, "planted", PlantedTarget)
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


def test_real_crashes_name_their_operator_and_the_layout_that_it_needs(crashes):
    prelu, grey = crashes.cells
    assert (prelu.error.stage, grey.error.stage) == ("lower", "execute")
    assert [culprit.ops for culprit in prelu.culprits] == [("aten.prelu.default",)]
    assert blamed(grey) == [(("0",), "crash")]
    assert "channels_last" in grey.culprits[0].finding
