"""OpenVINO's precisions and options."""

import os
import re
from collections.abc import Sequence
from typing import Annotated, ClassVar

from pydantic import Field

from opgap.configs.backend_target import BackendTarget
from opgap.configs.overrides import Finer
from opgap.configs.precisions import FP32, INT8
from opgap.configs.schema import one_of

SEVEN_BITS = "seven_bits"
_PRODUCTS = re.compile(r"\.(conv(\d|_|olution)|linear|addmm)")


def saturates() -> bool:
    """Without VNNI, x86 adds each two products of 8-bit numbers in 16 bits."""
    import torch

    features = torch.cpu.get_capabilities()
    has_vnni = any(is_there for name, is_there in features.items() if "vnni" in name)
    return features["architecture"] == "x86_64" and not has_vnni


def turn_telemetry_off() -> None:
    os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"


class OpenVinoTarget(BackendTarget):
    title = "OpenVINO"
    adapter = "opgap.tasks.backends.openvino.adapter:OpenVino"
    set_up = turn_telemetry_off
    precisions = (FP32, INT8)
    partitioner_class = "OpenvinoPartitioner"
    quantizer_class = "OpenVINOQuantizer"
    delegate_id = "OpenvinoBackend"
    quantizing_entry_points = ("nncf.experimental.torch.fx:quantize_pt2e",)
    own_quantizer_lines = (
        "# quantize_model() takes no quantizer. In its place, make an OpenVINOQuantizer, and after",
        "# these lines call prepare_pt2e(), your samples and convert_pt2e(fold_quantize=False).",
    )
    needs: ClassVar = dict.fromkeys(("openvino", "nncf"), "opgap[openvino]")
    packages = ("openvino", "nncf")
    # A user's script imports it without `set_up`.
    default_environment: ClassVar = {"OPENVINO_TELEMETRY_OPTOUT": "1"}
    options_by_precision: ClassVar = {INT8.name: ("mode", "weight_bits")}

    mode: Annotated[str, one_of("int8_sym", "int8_mixed", "int8_transformer")] = "int8_sym"
    weight_bits: Annotated[int, Field(ge=7, le=8)] = 8

    @property
    def workarounds(self) -> dict[str, Finer]:
        if not self.is_quantized or self.weight_bits == 7:
            return {}
        return {SEVEN_BITS: Finer({"weight_bits": 7}, "Give {} 7-bit weights")}

    def known_fault(self, ops: Sequence[str]) -> str | None:
        is_avoided = not self.workarounds or any(it.use == SEVEN_BITS for it in self.overrides)
        if is_avoided or self.device or not (saturates() and any(map(_PRODUCTS.search, ops))):
            return None
        how = "Run 'opgap fix' for" if self.lowered_by else "Set 'weight_bits: 7' for"
        return (
            "This CPU has no VNNI, and OpenVINO's 8-bit products then saturate at 16 bits."
            f" {how} weights that cannot, or run it on a CPU with VNNI."
        )
