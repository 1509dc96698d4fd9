"""Runs the app's own loop on the device's own outputs."""

import itertools
import pickle
from collections.abc import Collection, Iterator
from functools import partial
from typing import Any

import torch

from opgap.artifacts.report.calls import FreeRun
from opgap.configs.errors import OpgapError
from opgap.configs.methods import Drive
from opgap.tasks.compat.pytorch import pytree
from opgap.tasks.devices.base import Hints
from opgap.tasks.devices.links import ConnectionLost, DeviceError
from opgap.tasks.engine.execute.on_device import OnDevice
from opgap.tasks.engine.model.driving import Drives, Result
from opgap.tasks.engine.model.eager import agrees
from opgap.tasks.engine.model.signature import with_dataclasses_registered
from opgap.tasks.engine.model.state import seed_everything
from opgap.tasks.graphs.layouts import lay_out
from opgap.tasks.graphs.progress import counted
from opgap.tasks.graphs.samples import Call
from opgap.tasks.graphs.tensors import as_tensor

# A loop that waits for a token which never comes has to end too.
_MOST_TIMES_LONGER, _SPARE_CALLS = 4, 64


class _TooLong(OpgapError):
    pass


def run_free(
    program: OnDevice, drives: Drives, samples: Collection[int], limit_db: float
) -> Iterator[FreeRun]:
    for number, drive in enumerate(counted(pickle.loads(drives.frozen), "the device's own loop")):
        if number in samples:
            yield _FreeRunner(program, drives, number).run(drive, limit_db)


class _FreeRunner:
    def __init__(self, program: OnDevice, drives: Drives, number: int) -> None:
        self._program, self._drives, self._number = program, drives, number
        (self._expected,) = program.model.samples([number], program.cast_to)
        self._count = 0
        self._diverged: int | None = None

    def run(self, drive: Drive, limit_db: float) -> FreeRun:
        right, result, problem = self._drives.results[self._number], Result("", []), None
        self._program.start_afresh()
        seed_everything()
        try:
            with torch.no_grad():
                result = Result.of(
                    drive({it: partial(self._call, it) for it in self._drives.signatures})
                )
        except (ConnectionLost, DeviceError):
            raise
        except Exception as error:
            problem = f"{type(error).__name__}: {error}".removeprefix(f"{_TooLong.__name__}: ")
        if self._diverged is None and self._count < len(self._expected):
            self._diverged = self._count
        pairs = enumerate(itertools.zip_longest(right.leaves, result.leaves))
        first_item = next((at for at, pair in pairs if not _agree(*pair, limit_db)), None)
        return FreeRun(
            sample=self._number,
            calls=self._count,
            first_divergence=self._diverged,
            first_item=first_item,
            matches=first_item is None and self._diverged is None and problem is None,
            reference_result=right.text,
            device_result=result.text,
            problem=problem,
        )

    def _call(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        program, turn, signature = self._program, self._count, self._drives.signatures[method]
        if turn >= _MOST_TIMES_LONGER * len(self._expected) + _SPARE_CALLS:
            raise _TooLong(
                f"It was stopped after {turn} calls. The float model needs {len(self._expected)}."
            )
        where = f"Call {turn}, to {method}"
        leaves = signature.leaves(args, kwargs, where)
        tensors = signature.flatten(leaves, where)
        call = Call(method, lay_out(signature.program_arguments, tensors, program.cast_to))
        if self._diverged is None and not (
            turn < len(self._expected) and _is_alike(call, self._expected[turn])
        ):
            self._diverged = turn
        self._count += 1
        # A decoder mostly goes on as the float model did, so a runner may make those calls ahead.
        is_foreseen = program.model.facts.prompts and self._diverged is None
        later = self._expected[turn + 1 :] if is_foreseen and program.device.keeps_state else ()
        hints = Hints(1, partial(program.right_shape, self._number, turn, method), later=later)
        outputs = program.model_outputs(call, program.call(call, hints))
        compared = self._drives.compared[method]
        written = program.model.facts.interfaces[method].written_inputs
        for position, value in zip(written, outputs[len(compared) :], strict=True):
            leaves[position].copy_(value)
        returned, structure = pytree.tree_flatten(
            with_dataclasses_registered(self._drives.returns.get(method))
        )
        for position, value in zip(compared, outputs, strict=False):
            like = returned[position]
            is_tensor = isinstance(like, torch.Tensor)
            returned[position] = (
                value.to(like.dtype, copy=True) if is_tensor else as_tensor(value).item()
            )
        return pytree.tree_unflatten(returned, structure)


def _is_alike(call: Call, expected: Call) -> bool:
    """Floats may differ, since they are the device's own."""
    return call.method == expected.method and all(
        ours.shape == theirs.shape and (ours.is_floating_point() or torch.equal(ours, theirs))
        for ours, theirs in zip(call.inputs, expected.inputs, strict=True)
        if isinstance(ours, torch.Tensor)
    )


def _agree(right: Any, wrong: Any, limit_db: float) -> bool:
    if any(it is None or isinstance(it, str) for it in (right, wrong)):
        return type(right) is type(wrong) and right == wrong
    return agrees(right, wrong, limit_db)
