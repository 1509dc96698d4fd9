"""What kind of operator a node is, in an ATen or an edge graph."""

import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from opgap.tasks.compat.pytorch import NO_MODULE, OpOverload, aten_operator, schema_of

SCAN = torch.ops.higher_order.scan
MAP = torch.ops.higher_order.map_impl
WHILE = torch.ops.higher_order.while_loop
_VIEWS = """
    alias as_strided broadcast_to chunk contiguous detach diagonal expand expand_as flatten movedim
    narrow numpy_T mT permute reshape reshape_as select slice split split_with_sizes squeeze
    swapaxes t tensor_split transpose unbind unflatten unfold unsqueeze view view_as _unsafe_view
"""
_COPIES = "clone copy lift_fresh _clone_dim_order"
_CREATORS = """
    arange empty empty_like empty_strided empty_permuted _empty_dim_order eye fill full full_like
    linspace new_empty new_full new_ones new_zeros ones ones_like scalar_tensor zero zeros
    zeros_like
"""
_CHECKS = "_assert_async _assert_scalar _assert_tensor_metadata _local_scalar_dense item"
_NOT_COMPUTE = frozenset(f"{_VIEWS} {_COPIES} {_CREATORS} {_CHECKS}".split())
_REARRANGEMENTS = frozenset(f"{_VIEWS} flip repeat roll pixel_shuffle".split()) - {"as_strided"}
_SELECTIONS = "index index_select gather repeat_interleave upsample_nearest1d upsample_nearest2d"
_JOINS = "cat concat concatenate stack hstack vstack dstack column_stack"
_SCATTERS = "slice_scatter select_scatter"
CASTS = frozenset(("_to", "to", "_to_dim_order", "type_as"))
_IDENTITIES = frozenset(("alias", "clone", "contiguous", "detach", "lift_fresh"))
_RANDOM = ("rand", "bernoulli", "normal", "uniform", "multinomial")
_QUANTIZATION_PREFIXES = ("quantize_", "dequantize_", "choose_qparams")


def op_name(node: Node) -> str:
    """As in 'aten.conv2d.default'."""
    target = aten_operator(node.target) if is_edge(node) else node.target
    if isinstance(target, OpOverload):
        return str(target)
    namespace = getattr(target, "namespace", None)
    name = getattr(target, "__name__", str(target))
    return f"{namespace}.{name}" if namespace else name


def base_name(node: Node) -> str:
    """As in 'conv2d'. An edge graph's `view_copy` is a `view`."""
    parts = op_name(node).split(".")
    return parts[min(1, len(parts) - 1)].removesuffix("_copy")


def arguments(node: Node) -> dict[str, Any]:
    """By the names in the operator's schema, with their defaults."""
    parameters = getattr(schema_of(node.target), "arguments", ())
    defaults = {parameter.name: parameter.default_value for parameter in parameters}
    return {**defaults, **dict(zip(defaults, node.args, strict=False)), **node.kwargs}


def is_getitem(node: Node) -> bool:
    return node.target is operator.getitem


def is_cond(node: Node) -> bool:
    return node.target is torch.ops.higher_order.cond


def is_loop(node: Node) -> bool:
    return any(node.target is loop for loop in (SCAN, MAP, WHILE))


def is_control_flow(node: Node) -> bool:
    return is_cond(node) or is_loop(node)


def is_mode_region(node: Node) -> bool:
    """A no_grad or autocast block. Functionalization inlines it, and gives all of it one tag."""
    return base_name(node) in ("wrap_with_set_grad_enabled", "wrap_with_autocast")


def is_batch_norm(node: Node) -> bool:
    return node.op == "call_function" and "batch_norm" in base_name(node)


def is_quantization(node: Node) -> bool:
    return node.op == "call_function" and base_name(node).startswith(_QUANTIZATION_PREFIXES)


def is_quantize(node: Node) -> bool:
    return node.op == "call_function" and base_name(node).startswith("quantize_")


def is_dequantize(node: Node) -> bool:
    return node.op == "call_function" and base_name(node).startswith("dequantize_")


def is_static_quantize(node: Node) -> bool:
    return op_name(node) == "quantized_decomposed.quantize_per_tensor.default"


def is_training(node: Node) -> bool:
    """A dropout or a batch norm that behaves as in training."""
    has_modes = "dropout" in base_name(node) or is_batch_norm(node)
    return has_modes and any(arguments(node).get(flag) for flag in ("train", "training"))


def is_random(node: Node) -> bool:
    name = base_name(node)
    return name.startswith(_RANDOM) or ("dropout" in name and is_training(node))


def is_identity(node: Node) -> bool:
    """It returns its input's values in the same shape."""
    name = base_name(node)
    return name in _IDENTITIES or (name in CASTS and not _changes_dtype(node))


def is_rearrangement(node: Node) -> bool:
    """It returns elements of its first input, in an order that no value decides."""
    return node.op == "call_function" and base_name(node) in _REARRANGEMENTS


def is_selection(node: Node) -> bool:
    """It returns elements of its first input too, as its other arguments choose them."""
    return node.op == "call_function" and base_name(node) in _SELECTIONS.split()


def is_join(node: Node) -> bool:
    """It puts tensors side by side, as an assignment to a slice does too."""
    return node.op == "call_function" and base_name(node) in f"{_JOINS} {_SCATTERS}".split()


def is_compute(node: Node) -> bool:
    """It does more than view, copy, create or check a tensor."""
    if is_getitem(node) or is_control_flow(node) or is_quantization(node):
        return False
    if first_tensor(node) is None:
        return False
    name = base_name(node)
    return _changes_dtype(node) if name in CASTS else name not in _NOT_COMPUTE


def is_helper(node: Node) -> bool:
    """It is part of how an operator is written down, not an operator of its own."""
    return is_getitem(node) or is_quantization(node) or first_tensor(node) is None


def yields_tensor(node: Node) -> bool:
    return isinstance(node.meta.get("val"), torch.Tensor)


def first_tensor(node: Node) -> torch.Tensor | None:
    """The first tensor that the node returns, as tracing saw it."""
    value = node.meta.get("val")
    values = value if isinstance(value, list | tuple) else [value]
    return next((item for item in values if isinstance(item, torch.Tensor)), None)


def producer(node: Node) -> tuple[Node, int]:
    """The operator behind a value, and which of its outputs the value is."""
    if is_getitem(node):
        source, index = node.args
        assert isinstance(source, Node)
        assert isinstance(index, int)
        return source, index
    return node, 0


def subgraphs(node: Node) -> list[GraphModule]:
    """The graphs that a higher-order operator calls: for a cond, the true and the false branch."""
    owner = node.graph.owning_module
    attributes = (
        getattr(owner, str(argument.target), None)
        for argument in node.args
        if isinstance(argument, Node) and argument.op == "get_attr"
    )
    return [attribute for attribute in attributes if isinstance(attribute, GraphModule)]


def call_nodes(module: GraphModule) -> Iterator[Node]:
    """Every call, in order. Those of a subgraph come before the operator that calls it."""
    for node in module.graph.nodes:
        if node.op == "call_function":
            for subgraph in subgraphs(node):
                yield from call_nodes(subgraph)
            yield node


def node_ids(module: GraphModule) -> dict[Node, str]:
    """A unique name for every call. Names in a subgraph start with the subgraph's."""
    paths = {part: f"{path}." if path else "" for path, part in module.named_modules()}
    return {node: paths[node.graph.owning_module] + node.name for node in call_nodes(module)}


def is_edge(node: Node) -> bool:
    return type(node.target).__name__ == "EdgeOpOverload"


def _changes_dtype(node: Node) -> bool:
    source = node.all_input_nodes[0]
    return bool(getattr(source.meta.get("val"), "dtype", None) != node.meta["val"].dtype)


def ancestors(node: Node) -> Iterator[Any]:
    """The nodes of earlier graphs that it came from, nearest first."""
    pending = list(node.meta.get("from_node") or ())
    while pending:
        source = pending.pop(0)
        yield source
        pending += source.from_node


def module_path(node: Node) -> str:
    stack = node.meta.get("nn_module_stack") or {}
    path = str(list(stack.values())[-1][0]) if stack else ""
    return "" if path == NO_MODULE else path


def has_delegates(module: GraphModule) -> bool:
    return any(op_name(node).endswith("executorch_call_delegate") for node in call_nodes(module))


def results_of(graph: Graph) -> tuple[Any, ...]:
    results = graph.output_node().args[0]
    return tuple(results) if isinstance(results, list | tuple) else (results,)
