"""Post-training quantization, by ExecuTorch's plain recipe."""

from collections.abc import Iterable
from typing import Any

import torch
from torch.export import ExportedProgram
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
from torchao.quantization.pt2e.quantizer import Quantizer

from opgap.tasks.graphs.saving import export_again


def quantize(
    program: ExportedProgram,
    quantizer: Quantizer,
    calibration: Iterable[tuple[Any, ...]],
    example: tuple[Any, ...],
) -> ExportedProgram:
    module = program.module(check_guards=False)
    # Taken before the observers arrive, whose own buffers have to accumulate.
    initial = [(buffer, buffer.clone()) for buffer in module.buffers()]
    prepared = prepare_pt2e(module, quantizer)
    with torch.no_grad():
        for inputs in calibration:
            prepared(*inputs)
            for buffer, value in initial:
                buffer.copy_(value)
    return export_again(convert_pt2e(prepared), program, example)
