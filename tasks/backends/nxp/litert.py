"""NXP's IR on LiteRT, with the operators between its partitions on ExecuTorch's runtime.

The runtime cannot call out to LiteRT. So the bundle's .pte returns what each partition reads and
takes what it writes, and is run again after each wave of partitions until all of those are known.
"""

import importlib.util
import itertools
import time
import zipfile
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from opgap.artifacts.formats import FORMAT, Record
from opgap.artifacts.report.schema import RanOn
from opgap.configs.errors import Unavailable
from opgap.tasks.devices.base import NO_HINTS, Execution, Hints, Session
from opgap.tasks.devices.host import Host, HostSession

WIRING = "wiring.json"
CPU_PROGRAM = "cpu.pte"


class Port(Record):
    name: str
    shape: tuple[int, ...]
    dim_order: tuple[int, ...]
    dtype: str
    is_channels_last: bool
    """The IR has axis 1 last."""

    def blank(self) -> torch.Tensor:
        dtype = getattr(torch, self.dtype)
        return torch.empty_permuted(self.shape, self.dim_order, dtype=dtype).zero_()


class IrPartition(Record):
    wave: int
    inputs: Sequence[Port]
    outputs: Sequence[Port]


class Wiring(Record):
    format: int = FORMAT
    partitions: tuple[IrPartition, ...]


class LiteRt:
    ran_on: RanOn = "ir"
    driver: str | None = None
    keeps_state = False

    def __init__(self) -> None:
        if importlib.util.find_spec("ai_edge_litert") is None:
            raise Unavailable(
                "NXP's IR runs on ai-edge-litert, which is missing. Run: pip install 'opgap[nxp]'"
            )

    def describe(self) -> str:
        version = metadata.version("ai-edge-litert")
        return f"NXP's IR on LiteRT {version}'s reference kernels, {Host().describe()}"

    def open(self, program: Path, data: Path | None = None) -> Session:
        return _LiteRtSession(program)


class _LiteRtSession:
    def __init__(self, program: Path) -> None:
        with zipfile.ZipFile(program) as bundle:
            self._partitions = Wiring.model_validate_json(bundle.read(WIRING)).partitions
            numbers = range(len(self._partitions))
            self._models = [load_ir(bundle.read(f"{number}.tflite")) for number in numbers]
            self._cpu = HostSession(bundle.read(CPU_PROGRAM))

    def call(self, method: str, inputs: Sequence[Any], hints: Hints = NO_HINTS) -> Execution:
        start, partitions = time.perf_counter(), self._partitions
        written = [[port.blank() for port in part.outputs] for part in partitions]
        for wave in range(max(part.wave for part in partitions) + 2):
            self.reset()
            # Copies, since a program may write into its inputs.
            fresh = [it.clone() if isinstance(it, torch.Tensor) else it for it in inputs]
            outputs = [*self._cpu.call(method, [*fresh, *itertools.chain(*written)]).outputs]
            for number, part in reversed([*enumerate(partitions)]):
                read = {port.name: outputs.pop() for port in reversed(part.inputs)}
                if part.wave == wave:
                    last = {it.name for it in (*part.inputs, *part.outputs) if it.is_channels_last}
                    results = invoke(
                        self._models[number], read, [it.name for it in part.outputs], last
                    )
                    for blank, result in zip(written[number], results, strict=True):
                        blank.copy_(result.reshape(blank.shape))
        return Execution(outputs, time.perf_counter() - start)

    def reset(self) -> None:
        self._cpu.reset()


def load_ir(model: bytes) -> Any:
    """On the reference kernels. The default ones are XNNPACK's, whose faults are not the IR's."""
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    kernels = OpResolverType.BUILTIN_REF
    loaded = Interpreter(model_content=model, experimental_op_resolver_type=kernels)
    loaded.allocate_tensors()
    return loaded


def invoke(
    model: Any, inputs: dict[str, torch.Tensor], outputs: Sequence[str], channels_last: set[str]
) -> list[torch.Tensor]:
    details = (*model.get_input_details(), *model.get_output_details())
    indices = {tensor["name"]: tensor["index"] for tensor in details}
    # The converter drops an input that nothing reads.
    for name in inputs.keys() & indices.keys():
        laid_out = inputs[name].movedim(1, -1) if name in channels_last else inputs[name]
        model.set_tensor(indices[name], laid_out.contiguous().numpy())
    try:
        model.invoke()
    except RuntimeError as error:
        raise RuntimeError(f"LiteRT cannot run the IR that the backend made: {error}") from None
    if lacking := [name for name in outputs if name not in indices]:
        raise RuntimeError(f"The IR does not produce the partition's output {lacking[0]}.")
    results = ((name, torch.from_numpy(model.get_tensor(indices[name]))) for name in outputs)
    return [tensor.movedim(-1, 1) if name in channels_last else tensor for name, tensor in results]
