"""Spares the pass that turns copies into views most of its three walks of the graph for each."""

import contextlib
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

from executorch.exir.passes import replace_view_copy_with_view_pass as upstream
from executorch.exir.tensor import TensorSpec
from torch.fx import GraphModule, Node
from torch.utils._pytree import tree_map

_replace = upstream.ReplaceViewCopyWithViewPass.call
_is_safe: Any = getattr(upstream, "is_copy_to_view_safe", None)
_ALIASING = frozenset({upstream._VIEW_OP})


def installed() -> contextlib.AbstractContextManager[object]:
    if not _is_safe:
        # Earlier releases make no such walks.
        return contextlib.nullcontext()
    return patch.object(upstream.ReplaceViewCopyWithViewPass, "call", _replace_quickly)


def _replace_quickly(own: Any, module: GraphModule) -> Any:
    written = {*_written_in(module)}

    def is_safe(node: Node) -> bool:
        """Only a write to the copy or to its base can make a view differ."""
        roots: dict[Node, Node] = {}
        ours, theirs = (
            {upstream._alias_root(it, _ALIASING, roots) for it in nodes}
            for nodes in ((node, *node.all_input_nodes), written)
        )
        return (isinstance(node.args[0], Node) and ours.isdisjoint(theirs)) or _is_safe(node)

    mapping = SimpleNamespace(tree_map=_map_specs)
    with patch.multiple(upstream, is_copy_to_view_safe=is_safe, pytree=mapping):
        return _replace(own, module)


def _written_in(module: GraphModule) -> Iterator[Node]:
    for part in module.modules():
        for node in part.graph.nodes if isinstance(part, GraphModule) else ():
            yield from upstream._mutated_inputs(node)


def _map_specs(change: Callable[[Any], Any], specs: Any) -> Any:
    if type(specs) in (list, tuple):
        return type(specs)([_map_specs(change, it) for it in specs])
    is_leaf = specs is None or isinstance(specs, TensorSpec | int)
    return change(specs) if is_leaf else tree_map(change, specs)
