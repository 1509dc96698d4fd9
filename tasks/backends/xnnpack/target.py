"""XNNPACK's precisions and options."""

from dataclasses import replace
from typing import Annotated, Any

from pydantic import Field

from opgap.configs.backend_target import BackendTarget
from opgap.configs.overrides import LAYER_WAYS, Finer
from opgap.configs.precisions import BF16, FP16, FP32, INT8
from opgap.configs.schema import Count, one_of

FOUR_BITS = replace(INT8, name="8da4w")
_OPTIONS = {INT8.name: ("per_channel", "activations"), FOUR_BITS.name: ("group_size", "embedding")}

# A convolution of 1 × 1 may become a product, so those are one kind.
_KERNELS = {
    "(Dec|C)onvolution|(Dynamic )?Fully Connected|Batch Matrix": (
        "convolution",
        "linear",
        "addmm",
        "mm",
        "bmm",
    ),
    "Max Pooling": ("max_pool2d", "max_pool2d_with_indices"),
    "Average Pooling": ("avg_pool2d",),
    "Mean|Global Average": ("mean",),
    "Resize Bilinear": ("upsample_bilinear2d",),
    "Constant Pad": ("constant_pad_nd",),
    "Transpose": ("permute_copy",),
    "HardSwish": ("hardswish",),
    "Softmax": ("_softmax",),
    "Sigmoid": ("sigmoid",),
    "Tanh": ("tanh",),
    "(Approx)?GELU": ("gelu",),
    "Clamp": ("clamp", "relu", "hardtanh"),
    "Add": ("add",),
    "Subtract": ("sub",),
    "Multiply": ("mul",),
    "Divide": ("div",),
}


class XnnpackTarget(BackendTarget):
    title = "XNNPACK"
    adapter = "opgap.tasks.backends.xnnpack.adapter:Xnnpack"
    precisions = (FP32, FP16, BF16, INT8, FOUR_BITS)
    partitioner_class = "XnnpackPartitioner"
    delegate_id = "XnnpackBackend"
    profiled_kernels = _KERNELS
    converting_kernels = "Transpose|Convert|Copy|Pack LH"
    runs_on_arm = True
    varies_by_core = True
    passes_run_in_torch = True
    options_by_precision = _OPTIONS

    per_channel: bool = True
    activations: Annotated[str, one_of("static", "dynamic")] = "static"
    # XNNPACK's kernels take no other.
    group_size: Annotated[Count, Field(multiple_of=32)] = 32
    embedding: Annotated[str, one_of("float", "int8", "int4")] = "float"

    @property
    def is_calibrated(self) -> bool:
        return self.numerics == INT8

    @property
    def shares_edge(self) -> bool:
        # A plug-in that builds on this one may lower in ways of its own.
        return self.adapter == XnnpackTarget.adapter

    def lowering_options(self) -> dict[str, Any]:
        unused = () if self.numerics == FOUR_BITS else _OPTIONS[FOUR_BITS.name]
        return {key: it for key, it in super().lowering_options().items() if key not in unused}

    @property
    def how_to_keep_in_float(self) -> str:
        if self.activations == "dynamic":
            return "Let 'opgap fix' choose layers to smooth or to leave in float."
        return (
            "Calibrate on more typical samples, or let 'opgap fix' choose layers to quantize"
            " dynamically or to leave in float."
        )

    @property
    def finer(self) -> dict[str, Finer]:
        dynamic = Finer({"activations": "dynamic"}, "Quantize the activations of {} dynamically")
        return {"dynamic": dynamic} if self.activations == "static" and self.is_calibrated else {}

    @property
    def layer_ways(self) -> tuple[str, ...]:
        return (*LAYER_WAYS,) * self.is_quantized
