"""Arm's lowering, as ExecuTorch's guides for it have it."""

import pkgutil
from typing import Any

from executorch.backends.arm import quantizer as quantizers
from executorch.backends.arm.util._factory import create_partitioner, create_quantizer
from executorch.exir.backend.partitioner import Partitioner
from torch.export import ExportedProgram
from torchao.quantization.pt2e.quantizer import Quantizer


def compile_spec(kind: str, options: dict[str, Any]) -> Any:
    spec = pkgutil.resolve_name(f"executorch.backends.arm.{kind}")(**options)
    # A spec that a quantizer has used has this too, and the program keeps it.
    spec.set_pass_pipeline_config(spec._get_pass_pipeline_config())
    return spec


def make_quantizer(spec: dict[str, Any], per_channel: bool, activations: str) -> Quantizer:
    make_config = quantizers.get_symmetric_quantization_config
    if activations == "int16":
        make_config = quantizers.get_symmetric_a16w8_quantization_config
    quantizer = create_quantizer(compile_spec(**spec))
    quantizer.set_global(make_config(is_per_channel=per_channel))
    return quantizer


def make_partitioner(program: ExportedProgram, spec: dict[str, Any]) -> Partitioner:
    return create_partitioner(compile_spec(**spec))
