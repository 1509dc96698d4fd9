"""Makes a program take a scalar tensor where the model takes an int that varies."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.export import ExportedProgram

from opgap.configs.dims import Bounds
from opgap.tasks.engine.model.errors import ModelError
from opgap.tasks.graphs.saving import export_again


def take_numbers_as_tensors(
    program: ExportedProgram, bounds: Mapping[int, Bounds], example: tuple[Any, ...]
) -> ExportedProgram:
    """ExecuTorch 1.6 refuses an int input that varies. `bounds` is by the argument's position."""
    module = program.module(check_guards=False)
    graph, aten = module.graph, torch.ops.aten
    placeholders = graph.find_nodes(op="placeholder")
    with graph.inserting_before(placeholders[-1].next):
        for position, (low, high) in bounds.items():
            given = placeholders[position]
            readers = list(given.users)
            number = graph.call_function(aten.item.default, (given,))
            limits: dict[str, Any] = {"min": low, "max": high}
            graph.call_function(aten.sym_constrain_range.default, (number,), limits)
            for reader in readers:
                reader.replace_input_with(given, number)
    module.recompile()
    # Its own check of the inputs still expects the int.
    vars(module)["validate_inputs"] = False
    try:
        return export_again(module, program, example)
    except Exception as error:
        raise ModelError(
            "ExecuTorch 1.6 cannot take a Python int that varies, and the model does not export"
            " with a tensor in its place. Make the argument a scalar tensor, read it with .item(),"
            " and tell export what holds of it with torch._check(). The log says what is missing."
        ) from error
