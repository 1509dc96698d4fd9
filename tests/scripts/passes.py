"""Graph passes of a user's own, beside their script."""

from executorch.exir.dialects._ops import ops
from executorch.exir.pass_base import ExportPass, PassResult


class CheapGates(ExportPass):
    """Wrong: it takes a sigmoid for a tanh."""

    def call_operator(self, op, args, kwargs, meta):
        op = ops.edge.aten.tanh.default if op == ops.edge.aten.sigmoid.default else op
        return super().call_operator(op, args, kwargs, meta)


def drop_relus(module):
    """Wrong too, and a plain function."""
    for node in module.graph.find_nodes(op="call_function", target=ops.edge.aten.relu.default):
        node.replace_all_uses_with(node.args[0])
        module.graph.erase_node(node)
    module.recompile()
    return PassResult(module, True)
