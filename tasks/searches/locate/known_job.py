"""Lowers a cell again, and watches for the operator at which a dynamic size is fixed."""

import traceback
from typing import Any

from torch.fx import Node

from opgap.tasks.compat import patches
from opgap.tasks.engine.model.failing import restricts_a_size
from opgap.tasks.engine.partition.plan import follow
from opgap.tasks.graphs.tags import HANDLE, get_tag
from opgap.tasks.stages.loading import backend_of, methods_to_lower, plan_of
from opgap.tasks.stages.stored_cell import StoredCell


def first_to_fix_a_size(stored: StoredCell) -> tuple[int | None, bool]:
    """Its handle, and whether it was a verifier that had it in hand."""
    found: list[tuple[int | None, bool]] = []

    def note(log: Any, sizes: Any, prefix: str, guard: Any, *rest: Any, **named: Any) -> None:
        if restricts_a_size(sizes, guard):
            frames = [frame for frame, _ in traceback.walk_stack(None)]
            held = (it.f_locals.get(name) for it in frames for name in ("n", "node"))
            handles = (get_tag(it, HANDLE) for it in held if isinstance(it, Node))
            is_checked = any("verification" in it.f_globals.get("__name__", "") for it in frames)
            found.append((next(filter(None, handles), None), is_checked))
        log(sizes, prefix, guard, *rest, **named)

    for method, program in methods_to_lower(stored).items():
        backend, plan = backend_of(stored).for_method(method), plan_of(stored).of_method(method)
        with patches.LOG_GUARD.around(note):
            backend.to_edge(program.exported, follow(backend, program.exported, plan))
    return next(iter(found), (None, False))
