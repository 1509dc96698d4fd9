"""Where each operator came from: its module, and the line of source that a user would edit."""

import difflib
import itertools
import linecache
import re
import sys
import traceback
from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch.export import ExportedProgram
from torch.fx import Node
from torch.nn.modules import container

from opgap.tasks.compat import patches
from opgap.tasks.engine.model.user_code import LIBRARY_FOLDERS
from opgap.tasks.graphs.operators import (
    call_nodes,
    is_getitem,
    is_mode_region,
    module_path,
    op_name,
    subgraphs,
)
from opgap.tasks.graphs.tags import ORIGIN, RESULT, SOURCE, get_tag, set_tag

_MACHINERY = (f"{Path(torch.__file__).parent}/", f"{Path(__file__).parents[2]}/", "<")
_FRAME = re.compile(r'File "([^"\n]+)", line (\d+), in [^\n]*(?:\n    ([^\n]*))?')
_BUILT_AT = "_opgap_built_at"


class Line(NamedTuple):
    file: str
    number: int
    code: str

    @property
    def rank(self) -> int:
        """The user's own code is the most useful, then a model library's, then torch's."""
        if self.file.startswith(_MACHINERY) or Path(self.file).name == "contextlib.py":
            return 0
        return 1 if self.file.startswith(LIBRARY_FOLDERS) else 2

    def __str__(self) -> str:
        return f"{self.file}:{self.number}: {self.code}".removesuffix(": ")


def noting_where_modules_are_built() -> AbstractContextManager[object]:
    """Only torch calls a layer in an nn.Sequential, so its best line is where it was made."""

    def initialize(original: Any, module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> None:
        original(module, *args, **kwargs)
        # A strict export traces this function too, when a model slices a list of layers.
        if torch.compiler.is_dynamo_compiling():
            return
        frame: FrameType | None = sys._getframe(1)
        while frame and frame.f_code.co_filename.startswith(_MACHINERY):
            frame = frame.f_back
        if frame:
            vars(module)[_BUILT_AT] = frame.f_code.co_filename, frame.f_lineno

    return patches.MODULE_INIT.around(initialize)


def keeping_helper_frames() -> AbstractContextManager[object]:
    """So that a helper function or a lambda can be an operator's source line."""

    def keep(tracer: Any, frames: traceback.StackSummary) -> traceback.StackSummary:
        first = next((i for i, frame in enumerate(frames) if frame.name == "forward"), len(frames))
        kept = (
            it for it in frames[first:] if it.name == "forward" or Line(it.filename, 0, "").rank
        )
        return traceback.StackSummary.from_list([*kept])

    return patches.FILTER_FRAMES.replaced(keep)


def stamp_origins(program: ExportedProgram, model: torch.nn.Module | None) -> None:
    """Numbers the operators and notes their source, before anything transforms the graph."""
    modules = dict(model.named_modules(remove_duplicate=False)) if model is not None else {}
    for origin, node in enumerate(call_nodes(program.graph_module)):
        set_tag(node, ORIGIN, origin)
        set_tag(node, SOURCE, _best_line(node, modules.get(module_path(node))))
        # Dynamo traces a cond's branches, and may leave them without a line of their own.
        for subgraph in subgraphs(node):
            for inner in call_nodes(subgraph):
                set_tag(inner, SOURCE, get_tag(inner, SOURCE) or get_tag(node, SOURCE))
                if is_mode_region(node):
                    set_tag(inner, ORIGIN, origin)


def copy_origins(
    original: ExportedProgram, variant: ExportedProgram, replaced: Collection[str] = ()
) -> None:
    """Gives a second export of the model the first one's origins, though casts may differ.

    A module that was `replaced` has other operators, which together stand for its last one.
    """
    ours, theirs = (
        [node for node in call_nodes(program.graph_module) if not is_getitem(node)]
        for program in (original, variant)
    )
    names = [[(op_name(node), module_path(node)) for node in nodes] for nodes in (ours, theirs)]
    blocks = [(0, 0, len(ours))]
    if names[0] != names[1]:
        matcher = difflib.SequenceMatcher(None, names[0], names[1], autojunk=False)
        blocks = [*matcher.get_matching_blocks()]
    for our_start, their_start, size in blocks:
        for offset in range(size):
            set_tag(theirs[their_start + offset], ORIGIN, get_tag(ours[our_start + offset], ORIGIN))
    calls = (_calls_of_modules(nodes, {*replaced}) for nodes in (ours, theirs))
    for before, after in zip(*calls, strict=False):
        for node in after:
            set_tag(node, ORIGIN, get_tag(before[-1], ORIGIN))
        set_tag(after[-1], RESULT, [get_tag(before[-1], ORIGIN), 0])


def _calls_of_modules(nodes: Sequence[Node], paths: Collection[str]) -> list[list[Node]]:
    def call_of(node: Node) -> str | None:
        stack = node.meta.get("nn_module_stack") or {}
        return next((call for call, (path, _) in stack.items() if path in paths), None)

    return [[*own] for call, own in itertools.groupby(nodes, call_of) if call]


def _best_line(node: Node, module: torch.nn.Module | None) -> str:
    return str(best_of(lines_in(node.meta.get("stack_trace") or ""), module) or "")


def lines_in(stack_trace: str) -> list[Line]:
    return [
        Line(file, int(number), code.strip())
        for file, number, code in _FRAME.findall(stack_trace)
        if not file.startswith("<")
    ]


def best_of(frames: list[Line], module: torch.nn.Module | None) -> Line | None:
    """`frames` lead from the outermost to an operator of `module`."""
    if not frames:
        return None
    best = max(reversed(frames), key=lambda frame: frame.rank)
    built_at = vars(module).get(_BUILT_AT) if module is not None else None
    deeper = frames[frames.index(best) + 1 :]
    is_called_by_torch = best.rank == 0 or any(frame.file == container.__file__ for frame in deeper)
    if built_at and is_called_by_torch:
        file, number = built_at
        built = Line(file, number, linecache.getline(file, number).strip())
        best = built if built.rank >= max(best.rank, 1) else best
    return best
