"""torchao's 4-bit weights with dynamic 8-bit activations, for a module that export has made."""

from collections.abc import Callable
from operator import attrgetter
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torchao import quantization


def quantize_in_four_bits(
    module: GraphModule,
    group_size: int,
    embedding: str,
    keeps_float: Callable[[Node], bool] = lambda node: False,
) -> None:
    """What quantize_() does to the model's own layers. Groups have to divide a layer's inputs."""
    groups, aten = quantization.PerGroup(group_size), torch.ops.aten
    linear = quantization.Int8DynamicActivationIntxWeightConfig(vars(torch)["int4"], groups)
    ways = {aten.linear.default: (1, linear)}
    if embedding != "float":
        shares = groups if embedding == "int4" else quantization.PerAxis(0)
        config = quantization.IntxWeightOnlyConfig(getattr(torch, embedding), shares)
        ways[aten.embedding.default] = 0, config
    made: dict[Any, str] = {}
    for node in [it for it in module.graph.nodes if it.target in ways and not keeps_float(it)]:
        position, config = ways[node.target]
        source = node.args[position]
        weight = attrgetter(source.target)(module) if source.op == "get_attr" else None
        if weight is None or weight.dim() != 2 or weight.shape[1] % group_size:
            continue
        # Under a name of its own, since a head and an embedding may share one weight.
        if (key := (source.target, position)) not in made:
            layer = torch.nn.Linear(weight.shape[1], len(weight), bias=False, device="meta")
            layer.weight = torch.nn.Parameter(weight.detach(), requires_grad=False)
            quantization.quantize_(layer, config)
            made[key] = f"{source.target.replace('.', '_')}_{position}"
            module.register_parameter(made[key], layer.weight)
        with module.graph.inserting_before(node):
            node.update_arg(position, module.graph.get_attr(made[key]))
        # A quantized weight knows these functions, and not the operators behind them.
        if node.target is aten.linear.default:
            node.target = torch.nn.functional.linear
        else:
            node.target, node.args = torch.nn.functional.embedding, (node.args[1], node.args[0])
        if not source.users:
            module.graph.erase_node(source)
    read = {node.target for node in module.graph.find_nodes(op="get_attr")}
    for name, _ in [*module.named_parameters(remove_duplicate=False)]:
        if name not in read:
            owner, _, own = name.rpartition(".")
            delattr(module.get_submodule(owner), own)
    module.recompile()
