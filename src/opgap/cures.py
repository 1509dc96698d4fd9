"""The changes that `opgap fix` makes, for your own export script. docs/cures.md explains them."""

from opgap.tasks.engine.handles.numbering import mark_handles
from opgap.tasks.engine.quantize.layerwise import quantize_layers, smooth
from opgap.tasks.engine.quantize.mixed import MixedQuantizer, keep_in_float32
from opgap.tasks.engine.quantize.ranges import Recalibrated
from opgap.tasks.engine.quantize.rewrites import rewrite
from opgap.tasks.engine.quantize.weight_file import load_weights, use_steps
from opgap.tasks.graphs.delegation.rules import Operators

__all__ = [
    "MixedQuantizer",
    "Operators",
    "Recalibrated",
    "keep_in_float32",
    "load_weights",
    "mark_handles",
    "quantize_layers",
    "rewrite",
    "smooth",
    "use_steps",
]
