"""Arm's lowering, as ExecuTorch's guides for it have it."""

import pkgutil
from typing import Any

from executorch.backends.arm import quantizer as quantizers
from executorch.exir.backend.partitioner import Partitioner
from torch.export import ExportedProgram
from torchao.quantization.pt2e.quantizer import Quantizer

from opgap.tasks.compat.arm import create_partitioner, create_quantizer, with_pass_pipeline


def compile_spec(kind: str, options: dict[str, Any]) -> Any:
    return with_pass_pipeline(pkgutil.resolve_name(f"executorch.backends.arm.{kind}")(**options))


def make_quantizer(spec: dict[str, Any], per_channel: bool, activations: str) -> Quantizer:
    make_config = quantizers.get_symmetric_quantization_config
    if activations == "int16":
        make_config = quantizers.get_symmetric_a16w8_quantization_config
    quantizer = create_quantizer(compile_spec(**spec))
    quantizer.set_global(make_config(is_per_channel=per_channel))
    return quantizer


def make_partitioner(program: ExportedProgram, spec: dict[str, Any]) -> Partitioner:
    return create_partitioner(compile_spec(**spec))
