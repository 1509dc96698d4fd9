"""What torchao's quantize_() does to a model's layers, for a module that export has made."""

import re
from collections.abc import Callable, Iterator
from operator import attrgetter
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node
from torchao import quantization

CONFIGURATIONS = {
    "linear": "Int8DynamicActivationIntxWeightConfig",
    "embedding": "IntxWeightOnlyConfig",
}
# So many stay in the processor's cache.
_VALUES_AT_ONCE = 1 << 17


def layers_of(module: GraphModule) -> Iterator[tuple[Node, str]]:
    """The linear layers and embeddings that have a float weight of their own, and which each is."""
    kinds = {torch.ops.aten.linear.default: "linear", torch.ops.aten.embedding.default: "embedding"}
    for node in [*module.graph.nodes]:
        if node.target in kinds and weight_node(node).op == "get_attr":
            weight = weight_of(module, node)
            if weight.dim() == 2 and weight.is_floating_point():
                yield node, kinds[node.target]


def has_only_plain_layers(program: ExportedProgram) -> bool:
    """Each is an nn.Linear or an nn.Embedding, where quantize_() would find it."""
    layers = (node for node, _ in layers_of(program.module(check_guards=False)))
    stacks = ([*it.meta.get("nn_module_stack", {}).values()] for it in layers)
    return all(
        it and re.search(r"torch\.nn\..*\.(Linear|Embedding)\b", str(it[-1][1])) for it in stacks
    )


def weight_node(layer: Node) -> Any:
    return layer.args[layer.target is torch.ops.aten.linear.default]


def weight_of(module: GraphModule, layer: Node) -> torch.Tensor:
    weight: torch.Tensor = attrgetter(weight_node(layer).target)(module)
    return weight.detach()


def quantized(weight: torch.Tensor, op: str, bits: int, group: int | None) -> Any:
    """A few rows at a time, since torchao takes several times the memory of what it is given."""
    step = max(_VALUES_AT_ONCE // max(weight.shape[1], 1), 1)
    piece = _quantized_whole(weight[:step], op, bits, group)
    if len(weight) <= step:
        return piece
    names, details = piece.__tensor_flatten__()
    # Filled in place: small results between the pieces would keep malloc from reusing their memory.
    parts = {it: getattr(piece, it) for it in names}
    parts = {name: it.new_empty(len(weight), *it.shape[1:]) for name, it in parts.items()}
    for start in range(0, len(weight), step):
        piece = _quantized_whole(weight[start : start + step], op, bits, group) if start else piece
        for name, part in parts.items():
            part[start : start + step] = getattr(piece, name)
    whole = type(piece).__tensor_unflatten__(parts, details, weight.shape, weight.stride())
    return torch.nn.Parameter(whole, requires_grad=False)


def _quantized_whole(weight: torch.Tensor, op: str, bits: int, group: int | None) -> Any:
    shares = quantization.PerGroup(group) if group else quantization.PerAxis(0)
    layer = torch.nn.Linear(weight.shape[1], len(weight), bias=False, device="meta")
    layer.weight = torch.nn.Parameter(weight, requires_grad=False)
    quantization.quantize_(
        layer, getattr(quantization, CONFIGURATIONS[op])(getattr(torch, f"int{bits}"), shares)
    )
    return layer.weight


def quantize_weights(
    module: GraphModule,
    way_of: Callable[[Node, str], tuple[int, int | None] | None],
    steps: Any = None,
) -> None:
    """`way_of` gives a layer's bits and its group size, or None to pass over it.

    `steps` has the integers and scales of the layers that are not rounded to the nearest.
    """
    made: dict[Any, str] = {}
    for node, op in layers_of(module):
        source, way, position = weight_node(node), way_of(node, op), int(op == "linear")
        if way is None:
            continue
        # Under a name of its own, since a head and an embedding may share one weight.
        if (key := (source.target, op, way)) not in made:
            name = f"{source.target.replace('.', '_')}_{position}"
            while hasattr(module, name):
                name += "_"
            weight = quantized(weight_of(module, node), op, *way)
            if own := steps and steps.get((source.target, op, *way)):
                weight.qdata.copy_(own[0])
                weight.scale.copy_(own[1])
            module.register_parameter(name, weight)
            made[key] = name
        with module.graph.inserting_before(node):
            node.update_arg(position, module.graph.get_attr(made[key]))
        # A quantized weight knows these functions, and not the operators behind them.
        if op == "linear":
            node.target = torch.nn.functional.linear
        else:
            node.target, node.args = torch.nn.functional.embedding, (node.args[1], node.args[0])
    drop_unused_weights(module)


def drop_unused_weights(module: GraphModule) -> None:
    parameters = dict(module.named_parameters(remove_duplicate=False))
    for node in module.graph.find_nodes(op="get_attr"):
        if node.target in parameters and not node.users:
            module.graph.erase_node(node)
    read = {node.target for node in module.graph.find_nodes(op="get_attr")}
    for name in parameters.keys() - read:
        owner, _, own = name.rpartition(".")
        delattr(module.get_submodule(owner), own)
    module.recompile()
