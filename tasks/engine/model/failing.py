"""The line of the model's code at which it raised, or at which export gave up."""

import contextlib
import linecache
import sys
import traceback
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from opgap.tasks.compat import patches
from opgap.tasks.engine.model.errors import AT
from opgap.tasks.engine.model.provenance import Line, best_of, lines_in

_TOOLS = {"opgap", "executorch", "torchao", "pyarrow", "numpy", "sympy", *sys.stdlib_module_names}
_SIZES_TRIED = 64


@contextlib.contextmanager
def naming_the_line() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        note_line(error, line_of(error))
        raise


def note_line(error: BaseException, line: Line | None) -> None:
    notes = getattr(error, "__notes__", [])
    if line and not any(note.startswith(AT) for note in notes):
        vars(error)["__notes__"] = [*notes, f"{AT}{line}"]


@contextlib.contextmanager
def noting_restrictions() -> Iterator[list[Line]]:
    """The lines that hold for only some values of a size. Export says which size, and not where."""
    found = list[Line]()

    def note(
        log: Any, environment: ShapeEnv, prefix: str, guard: Any, *rest: Any, **named: Any
    ) -> None:
        if not found and restricts_a_size(environment, guard):
            found.extend(filter(None, [_best_in([*traceback.walk_stack(None)][::-1])]))
        log(environment, prefix, guard, *rest, **named)

    with patches.LOG_GUARD.around(note):
        yield found


def restricts_a_size(environment: ShapeEnv, guard: Any) -> bool:
    symbol, *others = getattr(guard, "free_symbols", None) or [None]
    allowed = environment.var_to_range.get(symbol)
    if others or allowed is None or not (allowed.lower.is_Integer and allowed.upper.is_Integer):
        return False
    # Export takes a size of 1 on trust.
    sizes = range(max(int(allowed.lower), 2), int(allowed.upper) + 1)
    return any(not guard.subs(symbol, it) for it in (*sizes[:_SIZES_TRIED], *sizes[-1:]))


def line_of(error: BaseException) -> Line | None:
    """The cause comes first. Dynamo and FX name the model's frames only in their message."""
    deeper = line_of(error.__cause__) if error.__cause__ else None
    quoted = best_of(lines_in(str(error)), None)
    found = filter(None, (deeper, quoted, _best_in(traceback.walk_tb(error.__traceback__))))
    return max((it for it in found if it.rank), key=lambda it: it.rank, default=None)


def _best_in(stack: Iterable[tuple[FrameType, int]]) -> Line | None:
    lines, module = list[Line](), None
    for frame, number in stack:
        file = frame.f_code.co_filename
        if frame.f_globals.get("__name__", "").partition(".")[0] not in _TOOLS:
            lines.append(Line(file, number, linecache.getline(file, number).strip()))
            owner = frame.f_locals.get("self") if frame.f_code.co_name == "forward" else None
            module = owner if isinstance(owner, torch.nn.Module) else module
    return best if (best := best_of(lines, module)) and best.rank else None
