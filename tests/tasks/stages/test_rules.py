"""Partitioning rules that a sweep file sets."""

from pathlib import Path

import pyarrow.parquet as pq
import pytest
import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import to_edge_transform_and_lower

from opgap.tasks.devices.host import HostSession
from tests.helpers import eager_model, run_plainly, shipped_bytes, write_sweep
from tests.models import cases as models


@pytest.fixture(scope="module")
def fixed(sweep):
    keep = [{"handles": 4, "models": "fractional_resize"}, {"modules": "7*", "models": "healthy"}]
    target = {"backend": "xnnpack", "rules": {"keep_on_cpu": keep, "min_operators": 2}}
    return sweep(
        [f"tests.models.cases:{name}" for name in ("fractional_resize", "healthy")], [target]
    )


def test_keeping_the_culprit_on_the_cpu_fixes_the_cell_and_the_cell_says_so(fixed):
    cell = fixed.cell("fractional_resize/xnnpack-fp32")
    assert (cell.verdict, cell.differs_from_stock, cell.taps_faithful) == ("pass", True, True)
    assert cell.operators.model_dump() == {"total": 5, "measured": 5, "delegated": 3}
    plan = pq.read_table(cell.files.plan).to_pylist()
    assert [(row["debug_handle"], row["rule"], row["round"]) for row in plan if row["rule"]] == [
        (4, "keep_on_cpu", 1),
        (5, "min_operators", 2),
    ]
    assert (cell.partitions, cell.border_bytes) == (1, (3 + 8) * 9 * 9 * 4)


def test_rules_that_change_nothing_leave_the_stock_program_and_a_typo_is_named(fixed, cases):
    cell, stock = (run.cell("healthy/xnnpack-fp32") for run in (fixed, cases))
    assert (cell.differs_from_stock, shipped_bytes(cell)) == (False, shipped_bytes(stock))
    assert "keep_on_cpu: no operator matches module '7*'." in cell.warnings


def test_the_recipe_gives_the_same_program_in_a_users_own_script(fixed, tmp_path):
    cell = fixed.cell("fractional_resize/xnnpack-fp32")
    module, inputs = eager_model(models.fractional_resize)
    script = {
        "program": torch.export.export(module, inputs),
        "XnnpackPartitioner": XnnpackPartitioner,
    }
    exec(cell.departure.recipe, script)
    edge = to_edge_transform_and_lower(script["program"], partitioner=[script["partitioner"]])
    (tmp_path / "own.pte").write_bytes(edge.to_executorch().buffer)
    own, shipped = (
        HostSession(file).call("forward", inputs).outputs[0].numpy().tobytes()
        for file in (tmp_path / "own.pte", Path(cell.files.program))
    )
    assert own == shipped
    assert len(script["partitioner"].partitions) == cell.partitions


def test_a_users_own_rule_is_read_afresh_with_what_it_imports(store, tmp_path):
    (tmp_path / "my_rules.py").write_text(
        "from limits import LARGEST\n"
        "def small_only(node, partition):\n"
        "    return 'too much' if partition.operations > LARGEST else None\n"
    )
    target = {"backend": "xnnpack", "rules": {"custom": "my_rules.py:small_only"}}
    file = write_sweep(tmp_path, ["tests.models.shapes:tiny"], [target])
    cells = []
    for largest in ("1", "1e9", "'text'"):
        (tmp_path / "limits.py").write_text(f"LARGEST = {largest}\n")
        cells += run_plainly(store, sweep_file=str(file)).cells
    assert [(cell.verdict, cell.partitions) for cell in cells] == [
        ("pass", 0),
        ("pass", 1),
        ("error", None),
    ]
    assert "too much (rule small_only, round 1)" in cells[0].warnings[0]
    assert "my_rules.py:small_only raised TypeError" in cells[2].error.message
