"""Tries a backend on a tiny model, to see how far this machine gets with it."""

import tempfile
from pathlib import Path

import torch

from opgap.artifacts.results import Checkup
from opgap.configs.errors import Unavailable
from opgap.configs.targets import DEFAULT_LIMITS_DB, Target
from opgap.tasks.backends.base import load_backend
from opgap.tasks.devices.base import Call
from opgap.tasks.gap.metrics import measure
from opgap.tasks.partition.quantize import quantize
from opgap.tasks.workers.failures import describe

_CHECK_VERSIONS = " To find a package with the wrong version, run: pip check"
_NO_SDK = "For a .pte that can be deployed, install the vendor's SDK, as ExecuTorch's guide says."


def check_backend(target: Target) -> Checkup:
    found: dict[str, object] = {"backend": target.backend}
    try:
        _try_out(target, found)
    except Exception as error:
        advice = "" if isinstance(error, Unavailable) else _CHECK_VERSIONS
        found["mend"] = f"{describe(error)}{advice}"
    return Checkup.model_validate(found)


def _try_out(target: Target, found: dict[str, object]) -> None:
    backend = load_backend(target)
    torch.manual_seed(0)
    model, inputs = torch.nn.Conv2d(8, 8, 1).eval(), (torch.randn(1, 8, 4, 4),)
    program = torch.export.export(model, inputs)
    if target.is_quantized:
        program = quantize(program, backend, [inputs], inputs).program
    with tempfile.TemporaryDirectory() as folder:
        written = backend.write(backend.to_edge(program, backend.partitioner()), Path(folder))
        if written.is_delegated != target.delegates:
            raise RuntimeError("the backend did not take a convolution.")
        found.update(can_lower=True, mend=None if written.deployable else _NO_SDK)
        device = backend.device()
        runs = device.run(Path(folder, written.runnable), [Call(inputs)], is_stateful=False)
        gap = measure(model(*inputs), next(runs).outputs[0])
    if problem := gap.problem(DEFAULT_LIMITS_DB[target.precision]):
        raise RuntimeError(f"a convolution came out wrong: {problem}.")
    found.update(can_execute=True, ran_on=device.ran_on, device=device.describe())
