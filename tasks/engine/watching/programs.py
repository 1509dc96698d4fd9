"""What a finished program says of its backend and precision, and whether it fits a model."""

import contextlib
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch
from executorch.runtime import Runtime

from opgap.artifacts.records import Binary
from opgap.configs.backends import installed_backends
from opgap.configs.errors import SettingError, Unavailable
from opgap.configs.precisions import FP32, INT8, Precision, lowest
from opgap.configs.targets import FORWARD
from opgap.tasks.backends.base import Backend, load_adapter
from opgap.tasks.devices.base import Device
from opgap.tasks.devices.board_runner import Declared, read_interface
from opgap.tasks.devices.contents import MethodContents, read_contents
from opgap.tasks.devices.host import Host
from opgap.tasks.engine.lowering.instrument import output_positions
from opgap.tasks.graphs.program import Program
from opgap.tasks.graphs.tensors import dtype_name


def main_method(content: bytes) -> str:
    methods = read_contents(content)
    return max(methods, key=lambda name: (name == FORWARD, methods[name].takes_inputs))


def backend_name(delegates: Collection[str], partitioner_classes: Collection[str]) -> str:
    installed = installed_backends()
    found = [name for name, it in installed.items() if it.delegate_id in delegates] or [
        name for name, it in installed.items() if it.partitioner_class in partitioner_classes
    ]
    # Of two, the one that needs more than the plain runtime has.
    found.sort(key=lambda name: (not installed[name].set_up, not installed[name].delegate_id))
    return next(iter(found), min(delegates, default="other" if partitioner_classes else "portable"))


def precision_in(content: bytes, method: MethodContents) -> Precision:
    found = [INT8 if name.startswith("quantized_decomposed") else FP32 for name in method.operators]
    for kind in installed_backends().values():
        if specs := [specs for name, specs in method.delegates if name == kind.delegate_id]:
            with contextlib.suppress(Unavailable):
                found.append(load_adapter(kind).precision_in(content, specs[0]))
    return lowest([FP32, *found])


def adopt(content: bytes, method: str, program: Program, example: Sequence[Any]) -> Binary:
    """The bytes as a build of `program`. `example` has that program's inputs."""
    # The reader knows only the dtypes that a runner can pass. The runtime checks any others.
    with contextlib.suppress(ValueError):
        if misfit := next(_misfits(*read_interface(content, method), program, example), None):
            raise SettingError(
                f"The program {misfit}. It has to take and return what the float model does."
            )
    return Binary(
        size_bytes=len(content),
        is_delegated=bool(read_contents(content)[method].delegates),
        is_stateful=bool(program.state),
        output_positions=output_positions(program),
        method=None if method == FORWARD else method,
    )


def _misfits(
    inputs: list[Declared], outputs: list[Declared], program: Program, example: Sequence[Any]
) -> Iterator[str]:
    if len(inputs) != len(example):
        yield f"takes {len(inputs)} input(s), and the model {len(example)}"
    if len(outputs) < len(program.returned()):
        yield f"returns {len(outputs)} output(s), and the model {len(program.returned())}"
    for index, (declared, value) in enumerate(zip(inputs, example, strict=True)):
        if declared.kind == "tensor" and isinstance(value, torch.Tensor):
            dtype, shape = dtype_name(value.dtype), tuple(value.shape)
            fits = len(shape) == len(declared.bound) and (
                declared.is_dynamic or shape == declared.bound
            )
            if dtype != declared.dtype or not fits:
                yield (
                    f"takes {declared.dtype} {list(declared.bound)} as input {index}, and the"
                    f" model {dtype} {list(shape)}"
                )


def device_for_finished(backend: Backend, delegates: Collection[str]) -> Device:
    device = backend.device() if delegates else Host()
    known = {*Runtime.get().backend_registry.registered_backend_names, backend.target.delegate_id}
    lacking = sorted({*delegates} - known) or [*delegates] * (device.ran_on == "ir")
    if lacking:
        raise Unavailable(
            f"Nothing on this machine runs a finished program for {lacking[0]}. Check it with"
            " 'program:' on a target that has a 'device'."
        )
    return device
