"""Tries the lines of a fix as a user would."""

import contextlib
import re
import shutil
import sys
import tempfile
from types import ModuleType

import torch

from tests.helpers import eager_model, stock_runtime


def paste(cure, scope):
    """As with its file beside it. Neither may import opgap."""
    for name, source in cure.script_files.items():
        sys.modules[name.removesuffix(".py")] = module = ModuleType(name.removesuffix(".py"))
        assert not re.search(r"(from|import) opgap", source)
        exec(source, vars(module))
    assert not re.search(r"(from|import) opgap", cure.script_lines)
    exec(cure.script_lines, scope)


def own_script(build, cell, partitioner=None, quantizer=None, calibration=(), first=None):
    """The cell's lines in a user's own export script, and that script's outputs."""
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from executorch.exir import to_edge_transform_and_lower
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

    runtime, (module, inputs) = stock_runtime(), eager_model(build)
    scope = {"XnnpackPartitioner": XnnpackPartitioner, "inputs": inputs, "calibration": calibration}
    scope |= {
        "program": torch.export.export(module, inputs),
        "quantizer": quantizer,
        "torch": torch,
    }
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        if cell.files.weights:
            shutil.copy(cell.files.weights, cell.cure.weights_file)
        paste(cell.cure, scope)
    program = scope["program"]
    if quantizer:
        prepared = prepare_pt2e(program.module(), scope["quantizer"])
        for sample in calibration:
            prepared(*sample)
        program = torch.export.export(convert_pt2e(prepared), inputs)
    partitioner = scope.get("partitioner", partitioner)
    edge = to_edge_transform_and_lower(program, partitioner=partitioner and [partitioner])
    content = edge.to_executorch(scope.get("config")).buffer
    method = runtime.load_program(content).load_method("forward")
    return [output.numpy().tobytes() for output in method.execute(list(first or inputs))]
