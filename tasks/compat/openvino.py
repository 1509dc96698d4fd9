"""What opgap needs of OpenVINO's quantizer that has no public name."""

import dataclasses
from typing import Any

from executorch.backends.openvino.quantizer.quantizer import OpenVINOQuantizer


class SevenBitQuantizer(OpenVINOQuantizer):
    """Two of its weights' products with 8-bit activations fit 16 bits. No option gives them."""

    def _get_torch_ao_qspec_from_nncf_config_for_ptq(self, point: Any) -> Any:
        spec = super()._get_torch_ao_qspec_from_nncf_config_for_ptq(point)
        if point.is_weight_quantization_point():
            return dataclasses.replace(spec, quant_min=-64, quant_max=63)
        return spec
