"""Other ways for a quantizer to find the range of each activation."""

import functools
import math
from dataclasses import replace
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torchao.quantization.pt2e import HistogramObserver, MinMaxObserver
from torchao.quantization.pt2e.quantizer import QuantizationSpec, Quantizer
from torchao.quantization.pt2e.quantizer.quantizer import Q_ANNOTATION_KEY

from opgap.configs.errors import SettingError, suggest
from opgap.tasks.graphs.operators import base_name

_CLIPPED_SHARE = 1e-4
# Beyond these inputs, a function is flat to within 1e-4.
_FLAT_BEYOND = {
    "hardswish": (-3.0, math.inf),
    "hardsigmoid": (-3.0, 3.0),
    "silu": (-12.0, math.inf),
    "gelu": (-5.0, math.inf),
    "sigmoid": (-12.0, 12.0),
    "tanh": (-6.0, 6.0),
}


class PercentileObserver(HistogramObserver):
    def _non_linear_param_search(self) -> tuple[torch.Tensor, torch.Tensor]:
        shares = self.histogram.double().cumsum(0) / self.histogram.sum()
        first, last = torch.searchsorted(shares, torch.tensor([_CLIPPED_SHARE, 1 - _CLIPPED_SHARE]))
        width = (self.max_val - self.min_val) / self.bins
        return self.min_val + first * width, self.min_val + (last + 1).clamp(max=self.bins) * width


_OBSERVERS = {
    "min_max": MinMaxObserver,
    "percentile": PercentileObserver,
    "least_error": HistogramObserver,
}


@functools.cache
def _observer_within(method: str, low: float, high: float) -> Any:
    class Within(_OBSERVERS[method]):  # type: ignore[misc,valid-type]
        def forward(self, tensor: torch.Tensor) -> torch.Tensor:
            super().forward(tensor.clamp(low, high))
            return tensor

    return _OBSERVERS[method] if math.isinf(low) else Within


def _range_that_matters(node: Node) -> tuple[float, float]:
    """Steps beyond it would be wasted on values that no reader tells apart."""
    names = (base_name(it).removesuffix("_") if it.op != "output" else "" for it in node.users)
    own = [_FLAT_BEYOND.get(it, (-math.inf, math.inf)) for it in names] or [(-math.inf, math.inf)]
    return min(low for low, _ in own), max(high for _, high in own)


class Recalibrated(Quantizer):
    """`quantizer`, with "min_max", "percentile" or "least_error" ranges for its activations."""

    def __init__(self, quantizer: Quantizer, method: str) -> None:
        super().__init__()
        if method not in _OBSERVERS:
            raise SettingError(f"There is no calibration '{method}'. {suggest(method, _OBSERVERS)}")
        self._quantizer = quantizer
        self._observer = functools.cache(
            lambda *limits, **kept: _observer_within(method, *limits).with_args(**kept)
        )

    def transform_for_annotation(self, model: GraphModule) -> GraphModule:
        transformed: GraphModule = self._quantizer.transform_for_annotation(model)
        return transformed

    def annotate(self, model: GraphModule) -> GraphModule:
        self._quantizer.annotate(model)
        for node in model.graph.nodes:
            if marks := node.meta.get(Q_ANNOTATION_KEY):
                given = marks.input_qspec_map.items()
                marks.input_qspec_map = {it: self._changed(it, spec) for it, spec in given}
                marks.output_qspec = self._changed(node, marks.output_qspec)
        return model

    def validate(self, model: GraphModule) -> None:
        self._quantizer.validate(model)

    def _changed(self, node: Node, spec: Any) -> Any:
        """Not the ranges of weights, nor those that are fixed, shared or found at run time."""
        if type(spec) is not QuantizationSpec or spec.is_dynamic or node.op == "get_attr":
            return spec
        made = getattr(spec.observer_or_fake_quant_ctr, "p", None)
        kind = made.func if made else spec.observer_or_fake_quant_ctr
        if not (isinstance(kind, type) and issubclass(kind, MinMaxObserver | HistogramObserver)):
            return spec
        kept = {"eps": made.keywords["eps"]} if made and "eps" in made.keywords else {}
        observer = self._observer(*_range_that_matters(node), **kept)
        return replace(spec, observer_or_fake_quant_ctr=observer)
