"""Pairing operators across an edit, and the margins of a change."""

from dataclasses import replace
from datetime import UTC, datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

from opgap.artifacts.history.baselines import compare_runs
from opgap.artifacts.history.changes import Side, compare_cells
from opgap.artifacts.history.matching import match_operators
from opgap.artifacts.history.saved import SavedReport, pack
from opgap.artifacts.report.change_wording import gate_text
from opgap.artifacts.report.environments import EnvironmentReport
from opgap.artifacts.report.schema import (
    CellReport,
    CheckReport,
    Files,
    Fingerprint,
    OperatorCounts,
    OutputGap,
    Report,
    Timing,
)
from opgap.artifacts.tables.rows import GapRow
from opgap.configs.gates import Margins

layers = st.lists(st.sampled_from(["conv", "relu", "norm"]), min_size=1, max_size=30)


def table(ops, modules=None):
    return [
        GapRow(
            i + 1, 0, f"aten.{op}", module, 0, "", True, True, status="measured", local_sqnr_db=130
        )
        for i, (op, module) in enumerate(
            zip(ops, modules or map(str, range(len(ops))), strict=True)
        )
    ]


@given(layers, st.data())
def test_a_layer_inserted_into_a_sequential_is_the_only_new_one(ops, data):
    at = data.draw(st.integers(0, len(ops)))
    pairs = match_operators(table(ops), table([*ops[:at], "resize", *ops[at:]]))
    assert pairs == {handle + (handle > at): handle for handle in range(1, len(ops) + 1)}


@given(layers, layers)
def test_any_two_tables_pair_one_to_one_and_like_with_like(before, after):
    pairs = match_operators(table(before), table(after))
    assert len(set(pairs.values())) == len(pairs)
    assert all(after[new - 1] == before[old - 1] for new, old in pairs.items())


def test_named_layers_are_told_apart_by_their_paths():
    pairs = match_operators(table(["conv"] * 2, ["a", "b"]), table(["conv"] * 3, ["a", "new", "b"]))
    assert pairs == {1: 1, 3: 2}


@given(layers, st.data())
def test_a_renamed_module_keeps_its_place_also_beside_a_new_layer(ops, data):
    names = [f"layer_{chr(97 + at)}" for at in range(len(ops))]
    at, new = (data.draw(st.integers(0, len(ops) - 1)) for _ in "ab")
    moved = [f"block.{name}" if index >= at else name for index, name in enumerate(names)]
    assert match_operators(table(ops, names), table(ops, moved)) == {
        handle: handle for handle in range(1, len(ops) + 1)
    }
    later = table([*ops[:new], "resize", *ops[new:]], [*moved[:new], "up", *moved[new:]])
    pairs = match_operators(table(ops, names), later)
    assert pairs == {handle + (handle > new): handle for handle in range(1, len(ops) + 1)}


def test_a_layer_that_went_is_not_taken_for_a_new_one_elsewhere():
    before = table(["conv", "relu", "norm"], ["a", "b", "c"])
    assert match_operators(before, table(["relu", "norm", "conv"], ["b", "c", "d"])) == {1: 2, 2: 3}


def test_a_name_that_stays_outweighs_the_place():
    before, after = (table(["conv"] * 4, ["stem", *it, "head"]) for it in ("ab", "bc"))
    assert match_operators(before, after) == {1: 1, 2: 3, 4: 4}


ROWS = table(["conv", "relu"])
MARKS = Fingerprint(graph="g", weights="w", inputs="i", versions={"executorch": "1.6.0"})
TIMING = Timing(fastest_ms=9, p90_ms=11, repeats=20, device="one", program="old")
CELL = CellReport(
    model="m",
    target="t",
    verdict="pass",
    expected="pass",
    limit_db=20,
    sqnr_db=40,
    stages={},
    seconds={},
    operators=OperatorCounts(total=2, measured=2, delegated=2),
    latency_ms=10,
    timing=TIMING,
    program_bytes=1000,
    device="one",
    files=Files(plan="plan", gaps="gaps.parquet"),
    fingerprint=MARKS,
)


def saved(rows):
    tables = {CELL.name: pack(rows)}
    report = Report(run="run", sweep="s", started=datetime.now(UTC), operator_tables=tables)
    return SavedReport.parse(report.model_dump_json().encode(), "file")


def change(rows=ROWS, before=ROWS, **fields):
    after = Side(saved(rows), CELL.model_copy(update=fields))
    return compare_cells(Side(saved(before), CELL), after, Margins())


def timed(latency_ms, fastest_ms, **changes):
    timing = TIMING.model_copy(update={"fastest_ms": fastest_ms, "program": "new", **changes})
    marks = MARKS.model_copy(update={"weights": "new"})
    return {"latency_ms": latency_ms, "timing": timing, "fingerprint": marks}


@pytest.mark.parametrize(
    ("fields", "kinds"),
    [
        ({"sqnr_db": 37.1, **timed(14.9, 14), "program_bytes": 1049}, ()),
        ({"sqnr_db": 36.9}, ("worse",)),
        ({"sqnr_db": 43.1}, ("better",)),
        ({"verdict": "gap", "sqnr_db": None}, ("newly_failing",)),
        ({"verdict": "not_run", "sqnr_db": None}, ()),
        ({**timed(15.1, 14), "program_bytes": 1051}, ("slower", "larger")),
        (timed(30, 9), ()),
        (timed(30, 30, program="old"), ()),
        (timed(30, 30, device="two"), ()),
        (timed(30, 30) | {"timing": None}, ()),
    ],
)
def test_margins(fields, kinds):
    assert change(**fields).kinds == kinds


def test_one_program_can_be_slower_on_another_runtime():
    def on(release, **fields):
        runtime = EnvironmentReport(name="app", executorch=release)
        return Side(saved(ROWS), CELL.model_copy(update={"runtime_environment": runtime, **fields}))

    slow = timed(30, 30, program="old")
    assert compare_cells(on("1.4.1"), on("1.6.0", **slow), Margins()).kinds == ("slower",)
    assert compare_cells(on("1.4.1"), on("1.4.1", **slow), Margins()).kinds == ()


def test_a_worse_pass_names_the_operator_whose_own_error_grew():
    (moved,) = change([ROWS[0], replace(ROWS[1], local_sqnr_db=35)], sqnr_db=30).operators
    assert (moved.handles, moved.what) == ((2,), "its own error went from 130.0 dB to 35.0 dB")


def test_where_no_own_error_grew_the_steepest_fall_is_named():
    def rows(*figures):
        each = zip(table(["a", "b", "c"]), figures, strict=True)
        return [replace(row, accumulated_sqnr_db=it) for row, it in each]

    (moved,) = change(rows(49.5, 36, 35), rows(50, 41, 40), sqnr_db=35).operators
    assert (moved.handles, "from 41.0 dB to 36.0 dB" in moved.what) == ((2,), True)


def test_a_change_has_its_figures_even_within_the_margins():
    assert change(sqnr_db=39).figures == "pass 40.0 dB -> pass 39.0 dB"


@given(st.lists(st.text(), min_size=1, max_size=5))
def test_any_module_name_comes_back_from_a_file(modules):
    rows = saved(table(["conv"] * len(modules), modules)).operator_rows(CELL.name)
    assert [row.module for row in rows] == modules


def test_less_delegation_names_the_operator_that_left():
    found = change(
        [replace(ROWS[0], delegated=False), ROWS[1]], operators=OperatorCounts(total=2, delegated=1)
    )
    assert (found.kinds, found.operators[0].handles) == (("less_delegated",), (1,))


def test_what_else_changed():
    marks = MARKS.model_copy(
        update={"weights": "x", "inputs": "y", "versions": {"executorch": "1.6.1"}}
    )
    differences = change(fingerprint=marks, device="two").differences
    assert differences == (
        "weights",
        "inputs",
        "device (one -> two)",
        "executorch (1.6.0 -> 1.6.1)",
    )


def with_a_part(level_db):
    checks = [CheckReport(kind="part", calls=1, sqnr_db=level_db)]
    output = OutputGap(name="y", sqnr_db=40, max_abs_error=1, problem=None, checks=checks)
    return Side(saved(ROWS), CELL.model_copy(update={"outputs": (output,)}))


def test_a_part_that_falls_is_worse_unless_the_baseline_is_from_before_there_were_parts():
    found = compare_cells(with_a_part(35), with_a_part(25), Margins())
    assert (found.kinds, "in its worst part 35.0 -> 25.0 dB" in found.figures) == (("worse",), True)
    assert compare_cells(Side(saved(ROWS), CELL), with_a_part(25), Margins()).kinds == ()


@pytest.mark.parametrize(
    ("gate", "fields", "said"),
    [
        ("slower", timed(300, 300, threads=8), "was timed on another processor"),
        ("slower", timed(300, 300, device="two"), "was timed on another processor"),
        ("slower", {"latency_ms": None, "timing": None}, "only one side has a latency"),
        ("larger", {"program_bytes": None}, "only one side has a program size"),
        ("less-delegated", {"files": Files()}, "only one side has a plan"),
        ("worse", {"verdict": "not_run"}, "now it is not_run"),
    ],
)
def test_a_gate_fails_for_what_it_could_not_compare(gate, fields, said):
    def holding(cell):
        cells = cell, CELL.model_copy(update={"model": "other"})
        return SavedReport(saved(ROWS).report.model_copy(update={"cells": cells}))

    before, after = holding(CELL), holding(CELL.model_copy(update=fields))
    changes, unjudged = compare_runs(before, after, gates=[gate])
    found = {"changes": changes, "unjudged": unjudged, "fail_on": [gate]}
    report = after.report.model_copy(update=found)
    assert (report.fails(), said in gate_text(report)) == (True, True), gate_text(report)
    assert compare_runs(before, before, gates=[gate])[1] == []
