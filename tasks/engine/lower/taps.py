"""Chooses where to tap: at the end of each fusion group, after its quantize."""

from collections.abc import Collection, Mapping

from torch.fx import Node

from opgap.artifacts.records import Tap
from opgap.artifacts.tables.placement import Placement
from opgap.tasks.engine.handles.resolution import value_of
from opgap.tasks.graphs.fusions import Fusions
from opgap.tasks.graphs.operators import (
    base_name,
    is_compute,
    is_cond,
    is_identity,
    is_quantization,
    is_static_quantize,
    node_ids,
    producer,
    yields_tensor,
)
from opgap.tasks.graphs.program import Program
from opgap.tasks.graphs.scalars import dtype_of, is_symbolic, only_feeds_checks
from opgap.tasks.graphs.tags import HANDLE, OUTPUT, get_tag
from opgap.tasks.graphs.tensors import dtype_name


def choose_taps(
    program: Program, placements: Mapping[int, Placement], fusions: Fusions
) -> dict[Node, Tap]:
    """A tap can disturb only the operators that are in a delegate."""
    delegated = {handle for handle, place in placements.items() if place.partition is not None}
    ids = node_ids(program.exported.graph_module)
    taps = {}
    for node in program.calls:
        operator, key = producer(node)[0], value_of(node)
        if key is None or not _is_worth_tapping(program, node):
            continue
        readers = _readers(node)
        tapped, scale, zero_point = node, None, None
        if readers and get_tag(operator, HANDLE) in delegated and not is_symbolic(node):
            first = readers[0]
            if _is_fused(fusions, delegated, operator, readers):
                continue
            if all(map(is_static_quantize, readers)):
                # A tap between an operator and its quantize would push it out of the delegate.
                tapped, scale, zero_point = first, first.args[1], first.args[2]
            else:
                tapped = _last_copy(node, placements)
        taps[tapped] = Tap(
            node_id=ids[tapped],
            debug_handle=key[0],
            output_index=key[1],
            pattern=" ".join(base_name(part) for part in (operator, *readers)),
            is_model_output=tapped in program.outputs,
            dtype=dtype_name(dtype_of(tapped)),
            is_symbolic=is_symbolic(tapped),
            scale=scale,
            zero_point=zero_point,
        )
    _cover_outputs(program, ids, taps)
    return taps


def _last_copy(node: Node, placements: Mapping[int, Placement]) -> Node:
    """XNNPACK removes a clone, and fails if both its input and its output leave the delegate."""

    def partition_of(part: Node) -> int | None:
        return placements.get(get_tag(part, HANDLE), Placement()).partition

    while len(users := [*node.users]) == 1 and base_name(users[0]) == "clone":
        if partition_of(users[0]) != partition_of(node) or not users[0].users:
            break
        node = users[0]
    return node


def _cover_outputs(program: Program, ids: dict[Node, str], taps: dict[Node, Tap]) -> None:
    """Where a quantizer has lost the model's last operators, the output itself stands for them."""
    covered = {(tap.debug_handle, tap.output_index) for tap in taps.values()}
    for node in program.outputs:
        key = get_tag(node, OUTPUT)
        if key and (key[0], key[1]) not in covered:
            covered.add((key[0], key[1]))
            taps[node] = Tap(
                node_id=ids[node],
                debug_handle=key[0],
                output_index=key[1],
                pattern="",
                is_model_output=True,
            )


def _is_worth_tapping(program: Program, node: Node) -> bool:
    operator = producer(node)[0]
    if is_symbolic(node):
        # Lowering drops the checks, and the runtime lacks some of the operators that feed them.
        return not program.around(node) and not only_feeds_checks(node)
    if not (node.users and yields_tensor(node) and program.has_fixed_steps(node)):
        return False
    if node in program.outputs:
        return True
    # Backends remove identities, and a tap on a dequantize crashes XNNPACK's passes.
    if is_identity(operator) or is_quantization(operator):
        return False
    # A view that changes nothing is removed, and the tap would show what the call stores there.
    if _is_view_of_state(program, operator):
        return False
    # The other branch has to return a tensor of the same shape.
    is_in_branch = any(map(is_cond, program.around(node)))
    if is_in_branch and not all(isinstance(size, int) for size in node.meta["val"].shape):
        return False
    # A backend expects to find a weight behind its views.
    return operator in program.varying or is_compute(operator)


def _is_view_of_state(program: Program, node: Node) -> bool:
    while node.op == "call_function" and not is_compute(node) and node.all_input_nodes:
        node = node.all_input_nodes[0]
    return node in program.state


def _readers(node: Node) -> list[Node]:
    """Who uses a value, seen through identities and past the checks that lowering drops."""
    readers = []
    for user in node.users:
        if user.op == "call_function" and is_identity(user):
            readers += _readers(user)
        elif not base_name(user).startswith(("_assert", "sym_")):
            readers.append(user)
    return readers


def _is_fused(
    fusions: Fusions, delegated: Collection[int], operator: Node, readers: list[Node]
) -> bool:
    beyond = _past_quantizers(readers)
    if not all(
        node.op == "call_function" and get_tag(node, HANDLE) in delegated for node in beyond
    ):
        return False
    readers = beyond if fusions.crosses_quantizers else readers
    return fusions.hides(operator) or (len(readers) == 1 and fusions.fuses(operator, readers[0]))


def _past_quantizers(readers: list[Node]) -> list[Node]:
    return [
        further
        for reader in readers
        for further in (_past_quantizers(_readers(reader)) if is_quantization(reader) else [reader])
    ]
