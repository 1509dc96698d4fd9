"""The operators of the edge dialect, which have no public name."""

from executorch.exir.dialects._ops import ops as edge_ops
