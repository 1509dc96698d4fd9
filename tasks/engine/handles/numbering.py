"""Gives each operator of the functionalized float program its debug handle."""

from collections import Counter, defaultdict

from torch.export import ExportedProgram
from torch.fx import Node

from opgap.artifacts.tables.rows import HandleRow
from opgap.tasks.engine.handles.resolution import expression_of, mark_by_origin
from opgap.tasks.engine.tracing.provenance import stamp_origins
from opgap.tasks.graphs.operators import (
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
from opgap.tasks.graphs.program import Program
from opgap.tasks.graphs.tags import HANDLE, OPERATOR, ORIGIN, ROLE, SOURCE, get_tag, set_tag
from opgap.tasks.graphs.tensors import dtype_name

NO_ORIGIN = -1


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


def number_operators(exported: ExportedProgram) -> tuple[Program, list[HandleRow]]:
    originals: dict[int, list[Node]] = defaultdict(list)
    for node in call_nodes(exported.graph_module):
        originals[get_tag(node, ORIGIN)].append(node)
    program = functionalize(exported)
    operators = [node for node in program.calls if not is_getitem(node)]
    for handle, node in enumerate(operators, 1):
        set_tag(node, HANDLE, handle)
        set_tag(node, ROLE, OPERATOR)
    for node in filter(is_getitem, program.calls):
        set_tag(node, HANDLE, handle_of(node))
        set_tag(node, ROLE, OPERATOR)
    seen: Counter[tuple[str, str]] = Counter()
    table = []
    for node in operators:
        original = _original_of(node, originals.get(get_tag(node, ORIGIN), [node]))
        cond, truth = program.branch_of.get(node, (None, None))
        module = module_path(original)
        if cond and not module:
            module = _owner_of_weights(program, node) or module_path(cond)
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
                branch=f"{handle_of(cond)}:{str(truth).lower()}" if cond else None,
                input_handles=tuple(
                    handle_of(source)
                    for source in program.sources(node)
                    if source.op == "call_function"
                ),
                dtype=None if tensor is None else dtype_name(tensor.dtype),
                shape=None if tensor is None else str(list(tensor.shape)),
                origin=NO_ORIGIN if origin is None else origin,
                expression=expression_of(program, node),
            )
        )
        seen[module, op_name(node)] += 1
    return program, table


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
