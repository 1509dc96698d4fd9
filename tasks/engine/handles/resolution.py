"""Finds the float program's handles again in a quantized or half-precision copy of it."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from torch.export import ExportedProgram
from torch.fx import Node, map_arg

from opgap.artifacts.tables.rows import HandleRow
from opgap.tasks.graphs.operators import (
    base_name,
    call_nodes,
    is_compute,
    is_getitem,
    is_quantization,
    op_name,
    producer,
)
from opgap.tasks.graphs.program import Program
from opgap.tasks.graphs.scalars import is_symbolic
from opgap.tasks.graphs.tags import (
    HANDLE,
    INSERTED,
    OPERATOR,
    ORIGIN,
    OUTPUT,
    PART,
    RESULT,
    ROLE,
    STANDS_FOR,
    get_tag,
    set_tag,
)


def resolve(
    program: Program, table: Sequence[HandleRow], outputs: Sequence[tuple[int, int] | None]
) -> None:
    """Tags every call with a handle, and with how it relates to that handle's operator."""
    table = [row for row in table if not row.writes]
    by_origin = rows_by_origin(table)
    found: dict[int, Node] = {}
    results = {
        node: result
        for node in program.calls
        if (result := get_tag(node, RESULT))
        and result[0] in by_origin
        and not is_quantization(node)
    }
    replaced = {origin for origin, _ in results.values()}
    numbers = {row.expression: row.debug_handle for row in reversed(table) if row.expression}
    for node in program.calls:
        if is_getitem(node) or is_symbolic(node):
            _tag(node, *_identify_helper(program, node, numbers))
            continue
        rows = by_origin.get(get_tag(node, ORIGIN), [])
        same = [row for row in rows if row.op == op_name(node) and row.debug_handle not in found]
        if rows and get_tag(node, ORIGIN) in replaced and not is_quantization(node):
            _tag(node, main_handle(rows), PART)
        elif same:
            found[same[0].debug_handle] = node
            _tag(node, same[0].debug_handle, OPERATOR)
        elif rows and is_compute(node) and not is_quantization(node):
            _tag(node, rows[-1].debug_handle, PART)
        else:
            _tag(node, None, INSERTED)
    adopt_orphans(program.calls)
    _mark_folded_batch_norms(table, found)
    # Functionalizing can make several nodes of one, and the last has its value.
    for (origin, index), node in {tuple(key): node for node, key in results.items()}.items():
        set_tag(node, STANDS_FOR, [main_handle(by_origin[origin]), index])
    for node, key in zip(program.outputs, outputs[: len(program.outputs)], strict=True):
        if key and node.op == "call_function":
            set_tag(node, OUTPUT, list(key))


def _identify_helper(
    program: Program, node: Node, numbers: dict[str, int]
) -> tuple[int | None, str]:
    if is_getitem(node):
        source = producer(node)[0]
        return get_tag(source, HANDLE), get_tag(source, ROLE)
    handle = numbers.pop(expression_of(program, node) or "", None)
    return handle, OPERATOR if handle else INSERTED


def expression_of(program: Program, node: Node) -> str | None:
    """What a symbolic number is, as in 'mul(#1, 4)'. Each export makes such nodes afresh."""
    if not is_symbolic(node) or is_getitem(node):
        return None

    def name(source: Node) -> str:
        outer = program.outside(source)
        is_input = outer in program.inputs
        return f"input {program.inputs.index(outer)}" if is_input else f"#{get_tag(outer, HANDLE)}"

    return f"{base_name(node)}({', '.join(map(str, map_arg(node.args, name)))})"


def rows_by_origin(table: Sequence[HandleRow]) -> dict[int, list[HandleRow]]:
    by_origin: dict[int, list[HandleRow]] = defaultdict(list)
    for row in table:
        by_origin[row.origin].append(row)
    return by_origin


def mark_by_origin(program: ExportedProgram, table: Sequence[HandleRow]) -> None:
    """For a program as first exported, which has no handles of its own."""
    by_origin = rows_by_origin(table)
    for node in call_nodes(program.graph_module):
        if rows := by_origin.get(get_tag(node, ORIGIN)):
            set_tag(node, HANDLE, main_handle(rows))


def main_handle(rows: Sequence[HandleRow]) -> int:
    """Of the operators that one became when it was functionalized, the one that stands for it."""
    return ([row for row in rows if row.is_compute] or rows)[-1].debug_handle


def value_of(node: Node) -> tuple[int, int] | None:
    """The handle and output index of the float operator whose value a node has, if there is one."""
    if key := get_tag(node, STANDS_FOR):
        return key[0], key[1]
    operator, index = producer(node)
    return (get_tag(operator, HANDLE), index) if get_tag(operator, ROLE) == OPERATOR else None


def adopt_orphans(nodes: Sequence[Node]) -> None:
    """A node that a pass added takes the handle of what it reads, or else of what reads it."""
    for node in nodes:
        _adopt(node, node.all_input_nodes)
    for node in reversed(nodes):
        _adopt(node, node.users)


def _adopt(node: Node, neighbours: Iterable[Node]) -> None:
    if get_tag(node, HANDLE) is None:
        handles = (get_tag(other, HANDLE) for other in neighbours if other.op == "call_function")
        _tag(node, next((handle for handle in handles if handle is not None), None), INSERTED)


def _tag(node: Node, handle: int | None, role: str) -> None:
    set_tag(node, HANDLE, handle)
    set_tag(node, ROLE, role)


def _mark_folded_batch_norms(table: Sequence[HandleRow], found: dict[int, Node]) -> None:
    readers = Counter(handle for row in table for handle in row.input_handles)
    for row in table:
        if "batch_norm" in row.op and row.debug_handle not in found and row.input_handles:
            source = row.input_handles[0]
            if source in found and readers[source] == 1:
                set_tag(found[source], STANDS_FOR, [row.debug_handle, 0])
