"""Spares a lowering the decompositions that would trace a program again and change nothing."""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest.mock import patch

from torch.export import ExportedProgram

from opgap.tasks.graphs.operators import call_nodes
from opgap.tasks.graphs.tags import HANDLE, get_tag


@contextlib.contextmanager
def skipping_idle_decompositions(is_shipped: bool) -> Iterator[None]:
    """ExecuTorch starts with an empty table, which only functionalizes.

    opgap has done just that, so without it the shipped program has been through exactly the stock
    steps. Any other program is also spared a table that has none of its operators.
    """
    decompose = ExportedProgram.run_decompositions

    def run(program: ExportedProgram, decomp_table: Any = None, *others: Any, **named: Any) -> Any:
        calls = list(call_nodes(program.graph_module))
        # The patterns that a backend exports for itself have no handles, and are not functional.
        if decomp_table is not None and any(get_tag(node, HANDLE) for node in calls):
            operators = set(decomp_table.keys())
            if not operators or (
                not is_shipped and operators.isdisjoint(it.target for it in calls)
            ):
                return program
        return decompose(program, decomp_table, *others, **named)

    with patch.object(ExportedProgram, "run_decompositions", run):
        yield
