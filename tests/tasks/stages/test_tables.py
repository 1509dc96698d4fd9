"""The stored tables, as other tools and the Python API read them."""

import re

import duckdb
import numpy as np
import pandas as pd
import pytest

import opgap
from tests.helpers import ROOT


def test_the_query_in_the_docs_joins_two_targets_on_the_handle(precisions):
    (sql,) = re.findall(r"```sql\n(.*?)```", (ROOT / "docs/data.md").read_text(), re.DOTALL)
    cells = {name: precisions.cell(f"healthy/xnnpack-{name}") for name in ("fp32", "int8")}
    files = {name: cell.files.device for name, cell in cells.items()}
    rows = duckdb.execute(sql, {**files, "handles": cells["fp32"].files.handles}).fetchall()
    assert [row[:2] for row in rows] == [(1, "0"), (2, "1"), (5, "4"), (6, "5"), (7, "6")]
    assert all(fp32_max == pytest.approx(int8_max, rel=0.05) for *_, fp32_max, int8_max in rows)


def test_an_operator_has_one_handle_in_every_precision(precisions):
    tables = [
        pd.read_parquet(cell.files.gaps)[["debug_handle", "op", "module"]]
        for cell in precisions.cells
    ]
    assert all(table.equals(tables[0]) for table in tables)


def test_a_fused_group_is_keyed_by_its_last_operator(precisions):
    name = "healthy/xnnpack-int8"
    rows = {row["debug_handle"]: row for row in precisions.gaps(name).to_pylist()}
    assert (rows[5]["handles"], rows[3]["status"], rows[4]["group_handle"]) == (
        [3, 4, 5],
        "fused",
        5,
    )
    with pytest.raises(opgap.NotFoundError, match="whose tensor has handle 5"):
        precisions.tensor(name, 3)


def test_the_accumulated_gap_follows_from_the_stored_tensors(precisions):
    for cell in precisions.cells:
        for row in precisions.gaps(cell.name).to_pylist():
            if row["status"] == "measured":
                reference = precisions.tensor(cell.name, row["debug_handle"], side="reference")
                error = precisions.tensor(cell.name, row["debug_handle"]) - reference.astype(float)
                sqnr = 20 * np.log10(np.linalg.norm(reference) / np.linalg.norm(error))
                assert row["accumulated_sqnr_db"] == pytest.approx(sqnr, abs=0.01)


def test_quantized_tensors_are_stored_raw_and_differ_locally_by_a_step_at_most(precisions):
    name = "healthy/xnnpack-int8"
    assert precisions.tensor(name, 5, dequantize=False).dtype == np.int8
    assert max(filter(None, precisions.gaps(name)["local_max_steps"].to_pylist()), default=0) <= 1


def test_every_edge_node_has_a_unique_id_a_parent_and_a_place(precisions, cases):
    for cell in (*precisions.cells, *cases.cells):
        plan = pd.read_parquet(cell.files.plan)
        assert plan.node_id.is_unique
        assert set(plan.debug_handle) <= set(pd.read_parquet(cell.files.handles).debug_handle)
        assert (plan.partition.isna() == plan.reason.notna()).all()


def test_a_run_opens_by_the_end_of_its_id(precisions, store):
    opened = opgap.open_run(precisions.id[-6:], store=store)
    assert (opened.report, opened.ok) == (precisions.report, True)
    with pytest.raises(opgap.NotFoundError, match="Did you mean 'healthy/xnnpack-int8'"):
        opened.cell("healthy/xnnpack-in8")
