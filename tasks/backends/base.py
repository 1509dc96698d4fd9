"""What opgap asks of a backend."""

import contextlib
import pkgutil
from collections.abc import Iterator
from typing import ClassVar

import torch
from executorch.exir import (
    ExecutorchBackendConfig,
    ExecutorchProgramManager,
    to_edge_transform_and_lower,
)
from executorch.exir.backend.partitioner import Partitioner
from executorch.exir.passes.init_mutable_pass import InitializedMutableBufferPass
from torch.export import ExportedProgram
from torch.fx import Node
from torchao.quantization.pt2e.quantizer import Quantizer

from opgap.configs.targets import Target
from opgap.tasks.devices.base import Device
from opgap.tasks.devices.host import Host


class Backend:
    """ExecuTorch's plain recipe. An adapter overrides what its backend does differently."""

    title: ClassVar[str]
    how_to_exclude: ClassVar[str] = ""
    """How a user keeps an operator off this backend's delegate."""
    how_to_keep_in_float: ClassVar[str] = ""

    def __init__(self, target: Target) -> None:
        self.target = target

    def quantizer(self) -> Quantizer:
        raise NotImplementedError(f"{self.title} has no quantized precision")

    def partitioner(self) -> Partitioner | None:
        return None

    # With gradients on, ExecuTorch refuses a mutable buffer whose update depends on a weight.
    @torch.no_grad()
    def lower(
        self, program: ExportedProgram, partitioner: Partitioner | None
    ) -> ExecutorchProgramManager:
        partitioners = None if partitioner is None else [partitioner]
        edge = to_edge_transform_and_lower(program, partitioner=partitioners)
        if not self.target.initialize_buffers:
            return edge.to_executorch()
        buffers = list(edge.exported_program().graph_signature.inputs_to_buffers)
        passes = [InitializedMutableBufferPass(buffers)]
        return edge.to_executorch(ExecutorchBackendConfig(passes=passes))

    def fuses(self, operator: Node, reader: Node) -> bool:
        """Whether the delegate merges an ATen operator with its only reader, barring a tap."""
        return False

    @contextlib.contextmanager
    def refusals(self) -> Iterator[dict[Node, str]]:
        """Collects the partitioner's own reasons for the nodes that it leaves out."""
        yield {}

    def device(self) -> Device:
        return Host()


def load_backend(target: Target) -> Backend:
    adapter: type[Backend] = pkgutil.resolve_name(target.adapter)
    return adapter(target)
