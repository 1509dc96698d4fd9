"""Random graphs with one planted fault or none. `make bench` has 300 of them."""

import pytest

from benchmarks.faults.graphs import SETTINGS
from benchmarks.faults.trials import TARGETS, run_trials


@pytest.fixture(scope="module")
def trials(server, tmp_path_factory):
    return [*run_trials(tmp_path_factory.mktemp("faults"), range(16))]


def test_each_target_meets_sound_and_faulty_graphs(trials):
    assert {it.outside for it in trials} == {"pass", "gap"}
    assert len({(it.cell.target, it.outside) for it in trials}) == 2 * len(TARGETS)


def test_a_fault_is_planted_in_each_place_where_it_could_hide(trials):
    assert {it.setting for it in trials if it.shows_its_plant} == {*SETTINGS}


def test_the_verdict_and_the_first_culprit_are_right(trials):
    assert [str(it) for it in trials if not it.is_right] == []
