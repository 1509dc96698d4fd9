"""Gives some operators more precision than the rest of the model."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torchao.quantization.pt2e.quantizer import Quantizer

from opgap.tasks.backends.base import Backend, adapters_for
from opgap.tasks.graphs.operators import is_getitem, producer

Choice = Callable[[Node], bool]


class MixedQuantizer(Quantizer):
    """`quantizer`, but for the chosen operators another, or None to leave them in float.

    Where several choices match an operator, the last one counts.
    """

    def __init__(
        self, quantizer: Quantizer, exceptions: Sequence[tuple[Choice, Quantizer | None]]
    ) -> None:
        super().__init__()
        self._usual, self._exceptions = quantizer, exceptions

    def transform_for_annotation(self, model: GraphModule) -> GraphModule:
        transformed: GraphModule = self._usual.transform_for_annotation(model)
        return transformed

    def annotate(self, model: GraphModule) -> GraphModule:
        calls = [node for node in model.graph.nodes if node.op == "call_function"]
        owners = {node: self._owner(producer(node)[0]) for node in calls}
        for quantizer in filter(None, dict.fromkeys(owners.values())):
            adapter = next(adapters_for(quantizer, "quantizer_class"), Backend)
            adapter.annotate(quantizer, model, [it for it in calls if owners[it] is not quantizer])
        return model

    def validate(self, model: GraphModule) -> None:
        self._usual.validate(model)

    def _owner(self, node: Node) -> Quantizer | None:
        matching = (quantizer for chosen, quantizer in reversed(self._exceptions) if chosen(node))
        return next(matching, self._usual)


def keep_in_float32(module: GraphModule, chosen: Choice) -> None:
    """Changes the `program.module()` of an fp16 model in place. Export it again afterwards."""
    calls = [node for node in module.graph.nodes if node.op == "call_function"]
    wide = {node for node in calls if chosen(producer(node)[0])}
    for node in calls:
        if node not in wide:
            continue
        for source in node.all_input_nodes:
            if source not in wide and _is_half(source):
                node.replace_input_with(source, _widened(module, source, node))
        outside = [user for user in node.users if user not in wide and not is_getitem(user)]
        if outside and _is_half(node):
            narrowed = _cast(node, node.meta["val"].dtype, before=node.next)
            for user in outside:
                user.replace_input_with(node, narrowed)
    module.recompile()


def _is_half(node: Node) -> bool:
    return getattr(node.meta.get("val"), "dtype", None) in (torch.float16, torch.bfloat16)


def _widened(module: GraphModule, source: Node, reader: Node) -> Node:
    """A weight is converted now, since a delegate only takes one that is a constant."""
    if source.op != "get_attr" or len(source.users) > 1:
        return _cast(source, torch.float32, before=reader)
    path, _, name = str(source.target).rpartition(".")
    weight = getattr(module.get_submodule(path), name)
    weight.data = weight.data.float()
    return source


def _cast(node: Node, dtype: torch.dtype, before: Node) -> Node:
    options: dict[str, Any] = {"dtype": dtype}
    with node.graph.inserting_before(before):
        return node.graph.call_function(torch.ops.aten._to_copy.default, (node,), options)
