"""A backend's IR on its own interpreter, with the operators between partitions on ExecuTorch's.

The runtime cannot call out to an interpreter. So a bundle's .pte returns what each partition reads
and takes what it writes, and is run again after each wave of partitions until all are known.
"""

import itertools
import time
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, ClassVar

import torch

from opgap.artifacts.formats import FORMAT, Record
from opgap.artifacts.report.schema import RanOn
from opgap.configs.errors import Unavailable
from opgap.configs.targets import FORWARD
from opgap.tasks.compat.pytorch import pytree
from opgap.tasks.devices.base import NO_HINTS, Execution, Hints, Session
from opgap.tasks.devices.host import HostSession

WIRING = "wiring.json"
CPU_PROGRAM = "cpu.pte"
Interpreted = Callable[[Sequence[torch.Tensor]], Sequence[torch.Tensor]]
"""Takes a tensor for each of a partition's inputs, and gives one for each of its outputs."""


class BundlePort(Record):
    name: str
    shape: tuple[int, ...]
    dim_order: tuple[int, ...]
    dtype: str
    is_channels_last: bool
    """The IR has axis 1 last."""
    index: int = 0
    """Among the delegate's inputs, or among its outputs."""

    def blank(self) -> torch.Tensor:
        dtype = getattr(torch, self.dtype)
        return torch.empty_permuted(self.shape, self.dim_order, dtype=dtype).zero_()


class IrPartition(Record):
    method: str = FORWARD
    wave: int
    inputs: Sequence[BundlePort]
    outputs: Sequence[BundlePort]


class Wiring(Record):
    format: int = FORMAT
    partitions: tuple[IrPartition, ...] = ()
    obstacle: str | None = None
    """Why the program cannot be run in this way."""


class IrDevice:
    ran_on: RanOn = "ir"
    driver: str | None = None
    keeps_state = True
    suffix: ClassVar[str]
    """Of the bundle's file for each partition."""

    def describe(self) -> str:
        raise NotImplementedError

    def load(self, model: bytes, partition: IrPartition) -> Interpreted:
        raise NotImplementedError

    def open(self, program: Path, data: Path | None = None) -> Session:
        with zipfile.ZipFile(program) as bundle:
            wiring = Wiring.model_validate_json(bundle.read(WIRING))
            if wiring.obstacle:
                raise Unavailable(wiring.obstacle)
            loaded = [
                (partition, self.load(bundle.read(f"{number}{self.suffix}"), partition))
                for number, partition in enumerate(wiring.partitions)
            ]
            return _BundleSession(loaded, HostSession(bundle.read(CPU_PROGRAM)))

    @classmethod
    def write(cls, path: Path, wiring: Wiring, models: Sequence[bytes], cpu: bytes) -> None:
        files = {WIRING: wiring.model_dump_json().encode(), CPU_PROGRAM: cpu}
        files.update({f"{number}{cls.suffix}": model for number, model in enumerate(models)})
        with zipfile.ZipFile(path, "w") as bundle:
            for name, content in files.items():
                bundle.writestr(zipfile.ZipInfo(name), content)


class _BundleSession:
    def __init__(self, loaded: Sequence[tuple[IrPartition, Interpreted]], cpu: HostSession) -> None:
        self._loaded, self._cpu = loaded, cpu
        self._past: list[tuple[str, list[Any]]] = []
        """Each earlier call of a program with state, with all that its partitions wrote."""

    def call(self, method: str, inputs: Sequence[Any], hints: Hints = NO_HINTS) -> Execution:
        start, own = time.perf_counter(), [it for it in self._loaded if it[0].method == method]
        written = [[port.blank() for port in part.outputs] for part, _ in own]
        given = [*_copied(inputs), *itertools.chain(*written)]
        del self._past[len(hints.earlier) :]
        for wave in range(max((part.wave + 1 for part, _ in own), default=0) + 1):
            # A run with blank tensors must leave no trace in the state.
            self._cpu.reset()
            for earlier, values in self._past:
                self._cpu.call(earlier, _copied(values))
            outputs = [*self._cpu.call(method, _copied(given)).outputs]
            for (part, interpret), blanks in reversed([*zip(own, written, strict=True)]):
                read = [outputs.pop() for _ in part.inputs][::-1]
                if part.wave == wave:
                    for blank, result in zip(blanks, interpret(read), strict=True):
                        blank.copy_(result.reshape(blank.shape))
        self._past.append((method, given))
        return Execution(outputs, time.perf_counter() - start)

    def reset(self) -> None:
        self._past = []


def _copied(values: Sequence[Any]) -> list[Any]:
    """A program may write into its inputs."""
    return [*pytree.tree_map_only(torch.Tensor, torch.clone, [*values])]
