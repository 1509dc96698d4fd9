"""Spares a tiny graph the thousands of operators that each decomposition registers anew.

That is two thirds of its lowering. A decomposition may call an operator that should have stayed
whole, so this is only for programs that are never shipped, and whose faults a script confirms.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any
from unittest.mock import patch

from torch.export import decomp_utils, exported_program


@contextlib.contextmanager
def installed() -> Iterator[None]:
    decompose = exported_program._decompose_exported_program

    def with_its_own(program: Any, *, cia_to_decomp: Any, **options: Any) -> Any:
        called = {node.target for node in program.graph.nodes}
        own = {op: it for op, it in cia_to_decomp.items() if op in called}
        return decompose(program, cia_to_decomp=own, **options)

    known = functools.cache(decomp_utils._collect_all_valid_cia_ops)
    with (
        patch.object(exported_program, "_decompose_exported_program", with_its_own),
        patch.object(decomp_utils, "_collect_all_valid_cia_ops", lambda: {*known()}),
        patch.object(exported_program, "_collect_all_valid_cia_ops", lambda: {*known()}),
    ):
        yield
