"""The changes that `opgap fix` makes, for your own export script. docs/cures.md explains them."""

from opgap.tasks.cure.precision import MixedQuantizer, keep_in_float32
from opgap.tasks.cure.rewrites import rewrite
from opgap.tasks.handles.numbering import mark_handles
from opgap.tasks.partition.context.rules import Operators

__all__ = ["MixedQuantizer", "Operators", "keep_in_float32", "mark_handles", "rewrite"]
