"""The searches: for taps that disturb, for the suspects that matter, and for what crashes."""

import itertools
import math
from collections import namedtuple
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from opgap.artifacts.records import Tap
from opgap.artifacts.store.searches import Diagnosis
from opgap.tasks.engine.blame.effects import _MOST_TRIALS, _try_each, explains, largest_jump
from opgap.tasks.engine.blame.narrowing import narrow_down
from opgap.tasks.engine.lower.tap_budget import divide
from opgap.tasks.graphs.gaps import Gap
from opgap.tasks.searches.deadline import OutOfTime
from opgap.tasks.searches.locate.crashes import signature
from opgap.tasks.searches.locate.diagnosis import _explained
from opgap.tasks.searches.locate.fewer_taps import drop_disturbing_taps
from opgap.tasks.searches.subsets import Subset, halves_if_many, smallest_subset
from opgap.tasks.stages.failure import StageFailed


def taps(count, pattern=str):
    return [
        Tap(
            node_id=str(i),
            debug_handle=i,
            output_index=0,
            pattern=pattern(i),
            is_model_output=False,
        )
        for i in range(count)
    ]


def search(all_taps, disturbing, most_trials=1000):
    trials = []

    def is_harmless(subset):
        trials.append(subset)
        return disturbing.isdisjoint(tap.debug_handle for tap in subset)

    selection = drop_disturbing_taps(all_taps, is_harmless, lambda: len(trials) < most_trials)
    return {tap.debug_handle for tap in selection.harmless}, len(trials)


@given(st.sets(st.integers(0, 39), min_size=1, max_size=4))
def test_exactly_the_disturbing_taps_go_in_about_log_n_trials_each(disturbing):
    harmless, trials = search(taps(40), disturbing)
    assert harmless == set(range(40)) - disturbing
    assert trials <= len(disturbing) * (math.ceil(math.log2(40)) + 1)


@given(st.sets(st.integers(0, 39), min_size=1), st.integers(0, 10))
def test_out_of_time_it_keeps_only_what_proved_harmless(disturbing, most_trials):
    harmless, trials = search(taps(40), disturbing, most_trials)
    assert harmless.isdisjoint(disturbing)
    assert trials <= most_trials


def test_a_pattern_that_repeats_in_every_layer_is_dropped_at_once():
    disturbing = set(range(3, 200, 10))
    harmless, trials = search(taps(200, lambda i: str(i % 10)), disturbing)
    assert harmless == set(range(200)) - disturbing
    assert trials < 20


@given(st.integers(0, 4999))
def test_the_worst_of_thousands_of_suspects_is_found_in_a_bounded_number_of_trials(guilty):
    trials = []

    def try_out(runs):
        trials.extend(runs)
        return [SimpleNamespace(rank=guilty not in it, suspects=it) for it in runs]

    findings = _try_each(list(range(5000)), try_out, _MOST_TRIALS)
    assert min(findings, key=lambda found: found.rank).suspects == [guilty]
    assert len(trials) <= 96


@given(st.integers(1, 3000), st.randoms(use_true_random=False))
def test_a_few_large_errors_stand_out_from_the_small_ones_of_all_the_others(count, random):
    noise = [random.uniform(0, 1) for _ in range(count)]
    guilty = set(random.sample(range(count), min(count, 3)))
    trials = []

    def rank(run):
        trials.append(run)
        return -sum(1000 if item in guilty else noise[item] for item in run)

    likely = narrow_down(range(count), lambda runs: map(rank, runs), 96)
    assert guilty <= set(likely)
    assert len(trials) + len(likely) <= 96
    assert count > 96 or likely == list(range(count))


@given(st.lists(st.integers(0, 20)), st.integers(1, 30))
def test_taps_are_divided_into_full_passes_that_keep_to_the_budget(sizes, budget):
    passes = divide(dict(enumerate(sizes)), budget)
    assert [tap for taps in passes for tap in taps] == list(range(len(sizes)))
    costs = [[sizes[tap] for tap in taps if sizes[tap]] for taps in passes]
    assert all(sum(own) <= budget or len(own) == 1 for own in costs)
    assert all(sum(own) + later[0] > budget for own, later in itertools.pairwise(costs))


def test_small_errors_do_not_explain_a_large_gap():
    def shares(*decibels):
        return [SimpleNamespace(fails_alone=False, effect=Gap(sqnr_db=value)) for value in decibels]

    assert explains(shares(23, 23), Gap(sqnr_db=19))
    assert not explains(shares(143, 146), Gap(sqnr_db=-5))
    assert not explains(shares(30), Gap(sqnr_db=None))


def test_then_the_lead_is_where_the_accumulated_error_jumps():
    group = namedtuple("group", "node reads")
    chain = [group("a", ()), group("b", ("a",)), group("c", ("b",))]
    totals = {
        link: SimpleNamespace(accumulated=Gap(sqnr_db=db))
        for link, db in zip(chain, (110, 5, -20), strict=True)
    }
    assert largest_jump(totals) == (chain[1], 110)


def asking(needed):
    asked = set()

    def holds(subset):
        asked.add(tuple(subset))
        return needed <= set(subset)

    return holds, asked


@given(st.integers(1, 500), st.data())
def test_the_smallest_subset_is_found_and_one_item_takes_log_n_questions(count, data):
    needed = data.draw(st.sets(st.integers(0, count - 1), min_size=1, max_size=4))
    holds, asked = asking(needed)
    assert smallest_subset(range(count), holds) == Subset(sorted(needed), is_minimal=True)
    allowed = math.ceil(math.log2(count)) + 1
    assert len(asked) <= (allowed if len(needed) == 1 else 3 * allowed * len(needed))


def test_nothing_is_found_where_nothing_holds():
    assert smallest_subset(range(9), lambda subset: False) is None


def test_out_of_time_the_search_gives_the_fewest_that_are_known_to_do():
    holds, asked = asking({3})

    def hurried(subset):
        if len(asked) == 2:
            raise OutOfTime
        return holds(subset)

    assert smallest_subset(range(64), hurried) == Subset(list(range(16)), is_minimal=False)


@pytest.mark.parametrize(
    ("first", "second", "is_same"),
    [
        ("Bad node p_head_weight at 0x7f3abc: [1, s7]", "Bad node p_held0 at 0x7f11de: [4]", True),
        (
            "failed with error 0x12 at instruction 3",
            "failed with error 0x12 at instruction 0",
            True,
        ),
        ("failed with error 0x12", "failed with error 0x20", False),
        ("A pass failed\nCaused by KeyError: a", "A pass failed\nCaused by TypeError: b", False),
    ],
)
def test_two_failures_are_the_same_but_for_their_particulars(first, second, is_same):
    assert (signature(StageFailed(first)) == signature(StageFailed(second))) == is_same


def test_an_operator_that_the_runtime_lacks_is_named_and_the_failure_stays_the_same():
    log = "  [VulkanBackend.cpp:480] assert failed (has_op): Missing operator: aten.any.dim"
    failure = StageFailed(f"The worker was killed by SIGABRT.\nThe log ends with:\n{log}")
    explained = _explained(failure, Diagnosis())
    assert explained.summary.startswith("The runtime lacks the operator aten.any.dim. ")
    assert signature(explained) == signature(failure)


@given(st.integers(1, 400))
def test_halves_leave_out_no_operator_and_part_no_close_neighbours(count):
    items = [*range(count)]
    parts = [{*it} for it in halves_if_many(items)]
    assert all(any({*items[at : at + 16]} <= it for it in parts) for at in items)
    assert max(map(len, parts)) <= max(99, count // 2 + 9)
