"""Pairing operators across an edit, and the margins of a change."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from opgap.artifacts.history.changes import Side, compare_cells
from opgap.artifacts.history.matching import match_operators
from opgap.artifacts.report.schema import CellReport, Files, Fingerprint, OperatorCounts
from opgap.artifacts.tables.rows import GapRow
from opgap.configs.sweep import Margins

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


ROWS = table(["conv", "relu"])
MARKS = Fingerprint(graph="g", weights="w", inputs="i", versions={"executorch": "1.6.0"})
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
    program_bytes=1000,
    device="one",
    files=Files(plan="plan", gaps="gaps.parquet"),
    fingerprint=MARKS,
)


def change(rows=ROWS, **fields):
    def side(cell, rows):
        return Side(
            SimpleNamespace(folder=SimpleNamespace(id="run"), operator_rows=lambda name: rows), cell
        )

    return compare_cells(side(CELL, ROWS), side(CELL.model_copy(update=fields), rows), Margins())


@pytest.mark.parametrize(
    ("fields", "kinds"),
    [
        ({"sqnr_db": 37.1, "latency_ms": 14.9, "program_bytes": 1049}, ()),
        ({"sqnr_db": 36.9}, ("worse",)),
        ({"sqnr_db": 43.1}, ("better",)),
        ({"verdict": "gap", "sqnr_db": None}, ("newly_failing",)),
        ({"verdict": "not_run", "sqnr_db": None}, ()),
        ({"latency_ms": 15.1, "program_bytes": 1051}, ("slower", "larger")),
    ],
)
def test_margins(fields, kinds):
    assert change(**fields).kinds == kinds


def test_a_worse_pass_names_the_operator_whose_own_error_grew():
    (moved,) = change([ROWS[0], replace(ROWS[1], local_sqnr_db=35)], sqnr_db=30).operators
    assert (moved.handles, moved.what) == ((2,), "its own error went from 130.0 dB to 35.0 dB")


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
