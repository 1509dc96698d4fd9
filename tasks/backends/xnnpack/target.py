"""XNNPACK's precisions and options."""

from typing import Annotated, Literal, Self

from pydantic import model_validator

from opgap.configs.overrides import Finer
from opgap.configs.precisions import FP16, FP32, INT8
from opgap.configs.schema import one_of, problem
from opgap.configs.targets import BackendTarget


class XnnpackTarget(BackendTarget):
    title = "XNNPACK"
    adapter = "opgap.tasks.backends.xnnpack.adapter:Xnnpack"
    precisions = (FP32, FP16, INT8)
    partitioner_class = "XnnpackPartitioner"
    delegate_id = "XnnpackBackend"
    how_to_keep_in_float = (
        "Calibrate on more typical samples, or let 'opgap fix' choose layers to quantize"
        " dynamically or to leave in float."
    )

    per_channel: bool = True
    activations: Annotated[Literal["static", "dynamic"], one_of("static", "dynamic")] = "static"

    @property
    def finer(self) -> dict[str, Finer]:
        dynamic = Finer({"activations": "dynamic"}, "Quantize the activations of {} dynamically")
        return {"dynamic": dynamic} if self.activations == "static" and self.is_quantized else {}

    @model_validator(mode="after")
    def _quantization_options_need_int8(self) -> Self:
        for option in ("per_channel", "activations"):
            changed = getattr(self, option) != XnnpackTarget.model_fields[option].default
            if changed and not self.is_quantized:
                raise problem(f"'{option}' only applies to precision int8.", option)
        return self
