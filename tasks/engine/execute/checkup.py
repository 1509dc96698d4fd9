"""Tries a backend on a tiny model, to see how far this machine gets with it."""

import tempfile
from pathlib import Path

import torch

from opgap.configs.backend_target import BackendTarget
from opgap.configs.targets import FORWARD
from opgap.tasks.backends.base import load_backend
from opgap.tasks.engine.execute.plainly import to_edge_plainly
from opgap.tasks.engine.quantize.quantize import quantize
from opgap.tasks.graphs.gaps import measure
from opgap.tasks.graphs.operators import has_delegates

_NO_SDK = "For a .pte that can be deployed, install the vendor's SDK, as ExecuTorch's guide says."


def try_backend(target: BackendTarget, found: dict[str, object]) -> None:
    """Fills in the fields of a `Checkup` as far as it gets."""
    backend = load_backend(target)
    torch.manual_seed(0)
    model, inputs = torch.nn.Conv2d(8, 8, 1).eval(), (torch.randn(1, 8, 4, 4),)
    expected, dtype = model(*inputs), getattr(torch, target.casts_to or "float32")
    inputs = (inputs[0].to(dtype),)
    program = torch.export.export(model.to(dtype), inputs)
    if target.is_quantized:
        program = quantize(program, backend, inputs)
    with tempfile.TemporaryDirectory() as folder:
        edge = to_edge_plainly(backend, program)
        if has_delegates(edge.exported_program().graph_module) != target.delegates:
            raise RuntimeError("the backend did not take a convolution.")
        written = backend.write(edge, Path(folder))
        found.update(can_lower=True, remedy=None if written.deployable else _NO_SDK)
        device = backend.device()
        session = device.open(Path(folder, written.runnable))
        gap = measure(expected, session.call(FORWARD, inputs).outputs[0])
    if problem := gap.problem(target.numerics.limit_db):
        raise RuntimeError(f"a convolution came out wrong: {problem}.")
    found.update(can_execute=True, ran_on=device.ran_on, device=device.describe())
