"""Copies what a cure's lines need of opgap into one file, so that a script needs no opgap."""

import re
from collections.abc import Sequence

from opgap.artifacts.keys import content_key
from opgap.artifacts.tables.rows import HandleRow
from opgap.tasks.backends.base import Backend
from opgap.tasks.backends.step_source import StepSource
from opgap.tasks.engine.handles.numbering import mark_handles
from opgap.tasks.engine.handles.resolution import main_handle, rows_by_origin
from opgap.tasks.engine.partition.partitioner import ContextPartitioner
from opgap.tasks.engine.quantize import layerwise, mixed, ranges, rewrites, weight_file
from opgap.tasks.graphs.delegation import rules
from opgap.tasks.graphs.operators import call_nodes
from opgap.tasks.graphs.tags import HANDLE, set_tag

_IMPORT = re.compile(r"^from opgap\.\w+ import (.*)\n", re.MULTILINE)
_KNOWN = {
    **{
        name: it
        for own in (layerwise, mixed, ranges, rewrites, rules, weight_file)
        for name, it in vars(own).items()
    },
    **{it.__name__: it for it in (mark_handles, ContextPartitioner)},
}
_HEADING = (
    '"""What the lines of a cure import. `opgap fix` has written it, and it needs no opgap."""'
)
_MARKING = """\
def mark_handles(program):
    # By each operator's place in the model as it was checked. After an edit, run the fix again.
    handles = {}
    for place, node in enumerate(call_nodes(program.graph_module)):
        set_tag(node, {!r}, handles.get(place))"""
_ADAPTERS = """\
class Backend:
{default}


class Adapter(Backend):
{own}


def adapters_for(value, attribute):
    names = {names!r}
    return (Adapter for kind in type(value).__mro__ if kind.__name__ == names[attribute])"""


def without_opgap(
    lines: str, backend: Backend, operators: Sequence[HandleRow]
) -> tuple[str, dict[str, str]]:
    """The lines, and the file that they then import, by its name."""
    names = sorted({name for it in _IMPORT.findall(lines) for name in it.split(", ")})
    if not names:
        return lines, {}
    source = StepSource(given=("adapters_for", "Backend"))
    own = []
    for name in names:
        # Working the handles out takes far more code than listing those that are needed.
        if name == "mark_handles" and len({it.method for it in operators}) == 1:
            own.append(_marking(source, backend, operators))
        else:
            source.define(_KNOWN[name])
    own += [_adapters(source, backend, names)] if source.used else []
    text = "\n\n\n".join([_HEADING, source.take(), *own]) + "\n"
    # Named by its content, so that the cures of several cells can lie in one folder.
    module = f"cure_{content_key(text)[:6]}"
    first = f"from {module} import {', '.join(names)}  # Copy {module}.py beside your script."
    return f"{first}\n{_IMPORT.sub('', lines)}", {f"{module}.py": text}


def _marking(source: StepSource, backend: Backend, operators: Sequence[HandleRow]) -> str:
    choices = *backend.target.overrides, *backend.target.rules.keep_on_cpu
    wanted = {handle for it in choices for handle in it.handles}
    handles = {origin: main_handle(it) for origin, it in rows_by_origin(operators).items()}
    source.define(call_nodes)
    source.define(set_tag)
    return _MARKING.format({at: it for at, it in handles.items() if it in wanted}, HANDLE)


def _adapters(source: StepSource, backend: Backend, names: list[str]) -> str:
    """In place of the search among all installed backends."""
    needed = {"ContextPartitioner": "traits", "MixedQuantizer": "annotate"}
    methods = [method for name, method in needed.items() if name in names]
    default, own = (
        "\n\n".join(source.method(getattr(kind, it)) for it in methods)
        for kind in (Backend, type(backend))
    )
    classes = {it: getattr(backend.target, it) for it in ("partitioner_class", "quantizer_class")}
    return _ADAPTERS.format(default=default, own=own, names=classes)
