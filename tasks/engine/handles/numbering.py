"""Gives each operator of the functionalized float program its debug handle."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from torch.export import ExportedProgram
from torch.fx import Node

from opgap.artifacts.tables.rows import HandleRow
from opgap.tasks.engine.handles.resolution import adopt_orphans, expression_of, mark_by_origin
from opgap.tasks.engine.model.provenance import stamp_origins
from opgap.tasks.engine.model.writes import last_writers
from opgap.tasks.graphs.operators import (
    base_name,
    call_nodes,
    first_tensor,
    is_compute,
    is_getitem,
    is_mode_region,
    module_path,
    op_name,
    producer,
    subgraphs,
)
from opgap.tasks.graphs.program import Methods, Program
from opgap.tasks.graphs.tags import HANDLE, OPERATOR, ORIGIN, ROLE, SOURCE, get_tag, set_tag
from opgap.tasks.graphs.tensors import dtype_name

NO_ORIGIN = -1
_WRITE = "aten.copy_.default"


def functionalize(exported: ExportedProgram) -> Program:
    """Without in-place operators, which would overwrite the values being compared.

    ExecuTorch's lowering starts with the same step, so it does not change the shipped program.
    """
    for node in call_nodes(exported.graph_module):
        if is_mode_region(node):
            # Exporting again rebuilds the region's own node, and only those inside keep their tag.
            origins = (get_tag(inner, ORIGIN) for inner in call_nodes(subgraphs(node)[0]))
            set_tag(node, ORIGIN, next((origin for origin in origins if origin is not None), None))
    return Program(exported.run_decompositions({}))


def number_methods(programs: Mapping[str, ExportedProgram]) -> tuple[Methods, list[HandleRow]]:
    """The handles go on from one method to the next."""
    methods, table = {}, list[HandleRow]()
    for name, exported in programs.items():
        methods[name], rows = number_operators(exported, len(table) + 1)
        table += (replace(row, method=name) for row in rows)
    return methods, table


def number_operators(exported: ExportedProgram, first: int = 1) -> tuple[Program, list[HandleRow]]:
    originals: dict[int, list[Node]] = defaultdict(list)
    for node in call_nodes(exported.graph_module):
        originals[get_tag(node, ORIGIN)].append(node)
    program = functionalize(exported)
    copies = dict.fromkeys(it for it in program.calls if _is_left_by_dropout(it, originals))
    operators = [node for node in program.calls if not (is_getitem(node) or node in copies)]
    for handle, node in enumerate(operators, first):
        set_tag(node, HANDLE, handle)
        set_tag(node, ROLE, OPERATOR)
    for node in filter(is_getitem, program.calls):
        set_tag(node, HANDLE, handle_of(node))
        set_tag(node, ROLE, OPERATOR)
    for node in copies:
        set_tag(node, HANDLE, None)
    adopt_orphans([*copies])

    def behind(node: Node) -> Node:
        return behind(program.sources(node)[0]) if node in copies else node

    seen: Counter[tuple[str, str]] = Counter()
    table = []
    for node in operators:
        original = _original_of(node, originals.get(get_tag(node, ORIGIN), [node]))
        parent, module = next(iter(program.around(node)), None), module_path(original)
        if parent and not module:
            module = _owner_of_weights(program, node) or module_path(parent)
        part = str(program.branch_of[node][1]).lower() if node in program.branch_of else "body"
        tensor = first_tensor(node)
        origin = get_tag(node, ORIGIN)
        table.append(
            HandleRow(
                debug_handle=handle_of(node),
                op=op_name(node),
                module=module,
                position=seen[module, op_name(node)],
                source=get_tag(original, SOURCE) or "",
                is_compute=is_compute(node),
                branch=f"{handle_of(parent)}:{part}" if parent else None,
                input_handles=tuple(
                    handle_of(source)
                    for source in map(behind, program.sources(node))
                    if source.op == "call_function"
                ),
                dtype=None if tensor is None else dtype_name(tensor.dtype),
                shape=None if tensor is None else str(list(tensor.shape)),
                origin=NO_ORIGIN if origin is None else origin,
                expression=expression_of(program, node),
            )
        )
        seen[module, op_name(node)] += 1
    return program, [*table, *_writes(exported, program, table, first + len(table))]


def _is_left_by_dropout(node: Node, originals: Mapping[int, Sequence[Node]]) -> bool:
    """Before torch 2.14, an idle one becomes a copy. Counted, it would shift every later handle."""
    before = {*map(base_name, originals.get(get_tag(node, ORIGIN), ()))}
    return base_name(node) == "clone" and "dropout" in before and "clone" not in before


def _writes(
    exported: ExportedProgram, program: Program, table: Sequence[HandleRow], first: int
) -> Iterator[HandleRow]:
    """A row for each buffer and input that a call writes to, after those of the operators."""
    writers, rows = last_writers(exported), {row.debug_handle: row for row in table}
    seen = Counter(row.module for row in table if row.op == _WRITE)
    for handle, (name, update) in enumerate(program.updates.items(), first):
        maker = (
            rows.get(get_tag(producer(update)[0], HANDLE)) if update.op == "call_function" else None
        )
        module, source = (maker.module, maker.source) if maker else (name.rpartition(".")[0], "")
        if writer := writers.get(name):
            module, source = module_path(writer), get_tag(writer, SOURCE) or source
        yield HandleRow(
            debug_handle=handle,
            op=_WRITE,
            module=module,
            position=seen[module],
            source=source,
            is_compute=False,
            branch=None,
            input_handles=(maker.debug_handle,) if maker else (),
            dtype=dtype_name(update.meta["val"].dtype),
            shape=str(list(update.meta["val"].shape)),
            origin=NO_ORIGIN,
            writes=name,
        )
        seen[module] += 1


def mark_handles(program: ExportedProgram) -> None:
    """Marks a freshly exported program's operators with the handles that opgap reports for them.

    The marks survive quantization and lowering, so that `KeepOnCpu(handles=...)` finds them.
    """
    stamp_origins(program, None)
    mark_by_origin(program, number_operators(program)[1])


def handle_of(node: Node) -> int:
    """A getitem shares the handle of the operator that it reads."""
    return int(get_tag(producer(node)[0], HANDLE))


def _owner_of_weights(program: Program, node: Node) -> str:
    """Export records no module inside a branch, but a weight's name still gives it away."""
    names = program.exported.graph_signature.inputs_to_parameters
    weights = (names[source.name] for source in program.sources(node) if source.name in names)
    return next(weights, "").rpartition(".")[0]


def _original_of(node: Node, candidates: list[Node]) -> Node:
    """Operators in a no_grad block share one origin, and are told apart by their order."""
    for candidate in candidates[:-1]:
        if candidate.target == node.target:
            candidates.remove(candidate)
            return candidate
    return candidates[-1]
