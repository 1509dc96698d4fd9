"""NXP's IR on LiteRT."""

import importlib.util
from collections.abc import Sequence
from importlib import metadata
from typing import Any

import torch

from opgap.configs.errors import Unavailable
from opgap.tasks.devices.bundles import Interpreted, IrDevice, IrPartition
from opgap.tasks.devices.host import Host


class LiteRt(IrDevice):
    suffix = ".tflite"

    def __init__(self) -> None:
        if importlib.util.find_spec("ai_edge_litert") is None:
            raise Unavailable(
                "NXP's IR runs on ai-edge-litert, which is missing. Run: pip install 'opgap[nxp]'"
            )

    def describe(self) -> str:
        version = metadata.version("ai-edge-litert")
        return Host(f"NXP's IR on LiteRT {version}'s reference kernels").describe()

    def load(self, model: bytes, partition: IrPartition) -> Interpreted:
        loaded, sides = load_ir(model), (partition.inputs, partition.outputs)
        inputs, outputs = ([port.name for port in side] for side in sides)
        last = {port.name for side in sides for port in side if port.is_channels_last}
        return lambda given: invoke(loaded, dict(zip(inputs, given, strict=True)), outputs, last)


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
