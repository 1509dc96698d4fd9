"""What a finished program says of its backend and precision, and whether it fits a model."""

import contextlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from executorch.runtime import Runtime

from opgap.artifacts.records import Binary
from opgap.artifacts.report.wording import listed
from opgap.configs.backends import installed_backends
from opgap.configs.errors import USE_A_DEVICE, SettingError, Unavailable
from opgap.configs.precisions import BF16, FP16, FP32, INT8, Precision, lowest
from opgap.configs.targets import FORWARD
from opgap.tasks.backends.base import Backend, load_adapter
from opgap.tasks.devices.base import Device
from opgap.tasks.devices.board_runner import Declared, read_interface
from opgap.tasks.devices.borders import borders_in, quantized
from opgap.tasks.devices.contents import MethodContents, methods_in, read_contents
from opgap.tasks.devices.host import Host
from opgap.tasks.devices.kernels import library_of, stem_of
from opgap.tasks.engine.lower.instrument import output_positions
from opgap.tasks.graphs.program import Methods, Program
from opgap.tasks.graphs.samples import Call, ModelData
from opgap.tasks.graphs.tensors import dtype_name


def methods_for(contents: Mapping[str, MethodContents], wanted: Sequence[str]) -> list[str]:
    """What the program calls a model's methods. If that has only one, any name will do."""
    if lacking := [name for name in wanted if name not in contents]:
        if len(wanted) > 1:
            raise SettingError(
                f"The program has no method '{lacking[0]}'. It has: {', '.join(contents)}."
            )
        return [max(contents, key=lambda name: (name == FORWARD, contents[name].takes_inputs))]
    return [*wanted]


def backend_name(delegates: Collection[str], partitioner_classes: Collection[str]) -> str:
    """`partitioner_classes` has each class before its bases."""
    installed = installed_backends()
    found = [name for name, it in installed.items() if it.delegate_id in delegates] or [
        name
        for kind in partitioner_classes
        for name, it in installed.items()
        if it.partitioner_class == kind
    ]

    def is_plain(name: str) -> tuple[bool, bool]:
        kind = installed[name]
        return not (kind.set_up or kind.needs), not kind.delegate_id

    # Of two, the one that needs more than the plain runtime has.
    found.sort(key=is_plain)
    return next(iter(found), min(delegates, default="other" if partitioner_classes else "portable"))


def precision_in(content: bytes, method: MethodContents) -> Precision:
    found = [INT8 if name.startswith("quantized_decomposed") else FP32 for name in method.operators]
    for kind in installed_backends().values():
        if specs := [specs for name, specs in method.delegates if name == kind.delegate_id]:
            with contextlib.suppress(Unavailable):
                found.append(load_adapter(kind).precision_in(content, specs[0]))
    return lowest([FP32, *found])


def cast_in(content: bytes, methods: Sequence[str]) -> str | None:
    """The 16-bit float that it takes, as the program of model.half() does."""
    with contextlib.suppress(ValueError):
        taken = {it.dtype for name in methods for it in read_interface(content, name)[0]}
        return None if FP32.dtype in taken else min(taken & {FP16.dtype, BF16.dtype}, default=None)
    return None


def adopt(
    content: bytes, alias: str | None, methods: Methods, model: ModelData, cast_to: str | None
) -> Binary:
    """The bytes as a build of `methods`. With an alias, that is their name for the only one."""
    contents, positions = read_contents(content), list[int | None]()
    borders = borders_in(contents)
    for name, program in methods.items():
        own, extra = alias or name, 0
        # The reader knows only the dtypes that a runner can pass. The runtime checks any others.
        with contextlib.suppress(ValueError):
            inputs, outputs = read_interface(content, own)
            example = quantized(borders, Call(own, model.example(name, cast_to))).inputs
            if misfit := next(_misfits(inputs, outputs, program, example), None):
                what = f"The program's {name}" if len(methods) > 1 else "The program"
                raise SettingError(
                    f"{what} {misfit}. It has to take and return what the float model does, or"
                    " integers by ExecuTorch's QuantizeInputs and QuantizeOutputs."
                )
            # A program for training returns its weights last.
            if weights := contents.get(f"__et_training_parameters_index_{own}"):
                extra = len(outputs) - int(weights.constant or 0)
        places = output_positions(program, model.facts.interfaces[name].written_inputs)
        positions += (at and at - extra for at in places)
    return Binary(
        size_bytes=len(content),
        is_delegated=any(contents[alias or name].delegates for name in methods),
        is_stateful=any(program.state for program in methods.values()),
        output_positions=tuple(positions),
        method=alias,
        shares_state=any(it.shares_state for it in contents.values()),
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


def device_for_finished(backend: Backend, delegates: Collection[str], program: Path) -> Device:
    used = {name for method in methods_in(program).values() for name in method.operators}
    # The user's own runtime has them, as one for a Cortex-M has CMSIS-NN's.
    registered = {*map(stem_of, Runtime.get().operator_registry.operator_names)}
    own = sorted(it for it in used if library_of(it) == "custom" and stem_of(it) not in registered)
    if own:
        raise Unavailable(
            f"This machine's runtime has no kernel for {listed(own, ', ')}. Load their library in"
            f" the script with torch.ops.load_library(). Or else: {USE_A_DEVICE}"
        )
    device = backend.device() if delegates else Host()
    known = {*Runtime.get().backend_registry.registered_backend_names, backend.target.delegate_id}
    lacking = sorted({*delegates} - known) or [*delegates] * (device.ran_on == "ir")
    if lacking:
        raise Unavailable(
            f"Nothing on this machine runs a finished program for {lacking[0]}. {USE_A_DEVICE}"
        )
    return device
