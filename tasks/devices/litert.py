"""A backend's IR on LiteRT, with the operators between its partitions on ExecuTorch's runtime.

The runtime cannot call out to LiteRT. So the bundle's .pte returns what each partition reads and
takes what it writes, and is run again after each wave of partitions until all of those are known.
"""

import contextlib
import tempfile
import time
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from opgap.artifacts.formats import FORMAT, Record
from opgap.artifacts.report import RanOn
from opgap.configs.errors import Unavailable
from opgap.tasks.devices.base import Call, Execution
from opgap.tasks.devices.host import Host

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
    driver = None

    def __init__(self, ir: str) -> None:
        self._ir = ir
        try:
            from ai_edge_litert import interpreter
        except ImportError:
            raise Unavailable(
                f"{ir} runs on ai-edge-litert, which is missing. Run: pip install 'opgap[nxp]'"
            ) from None
        self._litert = interpreter

    def describe(self) -> str:
        version = metadata.version("ai-edge-litert")
        return f"{self._ir} on LiteRT {version}'s reference kernels, {Host().describe()}"

    def run(self, program: Path, calls: Iterable[Call], is_stateful: bool) -> Iterator[Execution]:
        with zipfile.ZipFile(program) as bundle, tempfile.TemporaryDirectory() as folder:
            partitions = Wiring.model_validate_json(bundle.read(WIRING)).partitions
            models = [self._load(bundle.read(f"{n}.tflite")) for n in range(len(partitions))]
            cpu_program = Path(bundle.extract(CPU_PROGRAM, folder))
            pending: list[Call] = []
            passes = Host().run(cpu_program, iter(pending.pop, None), is_stateful)
            for inputs in (call.inputs for call in calls):
                start = time.perf_counter()
                written = [[port.blank() for port in part.outputs] for part in partitions]
                for wave in range(max(part.wave for part in partitions) + 2):
                    # Copies, since a program may write into its inputs.
                    fresh = [v.clone() if isinstance(v, torch.Tensor) else v for v in inputs]
                    pending.append(Call([*fresh, *(tensor for part in written for tensor in part)]))
                    outputs = list(next(passes).outputs)
                    for number in reversed(range(len(partitions))):
                        part = partitions[number]
                        read = [outputs.pop() for _ in part.inputs][::-1]
                        if part.wave == wave:
                            written[number] = _invoke(models[number], part, read)
                yield Execution(outputs, time.perf_counter() - start)

    def _load(self, model: bytes) -> Any:
        # The default resolver hands the graph to XNNPACK, whose faults are not the IR's.
        kernels = self._litert.OpResolverType.BUILTIN_REF
        loaded = self._litert.Interpreter(
            model_content=model, experimental_op_resolver_type=kernels
        )
        loaded.allocate_tensors()
        return loaded


def _invoke(
    model: Any, partition: IrPartition, inputs: Sequence[torch.Tensor]
) -> list[torch.Tensor]:
    details = (*model.get_input_details(), *model.get_output_details())
    indices = {tensor["name"]: tensor["index"] for tensor in details}
    for port, tensor in zip(partition.inputs, inputs, strict=True):
        # The converter drops an input that nothing reads.
        with contextlib.suppress(KeyError):
            laid_out = tensor.movedim(1, -1) if port.is_channels_last else tensor
            model.set_tensor(indices[port.name], laid_out.contiguous().numpy())
    try:
        model.invoke()
    except RuntimeError as error:
        raise RuntimeError(f"LiteRT cannot run the IR that the backend made: {error}") from None
    outputs = []
    for port in partition.outputs:
        if port.name not in indices:
            raise RuntimeError(f"The IR does not produce the partition's output {port.name}.")
        tensor = torch.from_numpy(model.get_tensor(indices[port.name]))
        logical = tensor.movedim(-1, 1) if port.is_channels_last else tensor
        outputs.append(port.blank().copy_(logical.reshape(port.shape)))
    return outputs
