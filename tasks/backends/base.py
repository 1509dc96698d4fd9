"""What opgap asks of a backend."""

import contextlib
import math
import pkgutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal

import torch
import yaml
from executorch.exir import (
    EdgeProgramManager,
    ExecutorchBackendConfig,
    ExecutorchProgramManager,
    to_edge_transform_and_lower,
)
from executorch.exir.backend.partitioner import Partitioner, PartitionResult
from executorch.exir.delegate import executorch_call_delegate
from executorch.exir.passes.init_mutable_pass import InitializedMutableBufferPass
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node
from torchao.quantization.pt2e.quantizer import Quantizer

from opgap.artifacts.results import PTE
from opgap.configs.targets import Target
from opgap.tasks.backends.recipe import Recipe
from opgap.tasks.devices.base import Device
from opgap.tasks.devices.host import Host
from opgap.tasks.dumps.layout import NativeTensor
from opgap.tasks.graphs.fusions import Fusions
from opgap.tasks.graphs.operators import call_nodes
from opgap.tasks.handles.following import following_replacements
from opgap.tasks.partition.context.traits import Traits

Purpose = Literal["shipped", "tapped", "recorded"]
"""A recorded program has no taps. It comes with an ETRecord, and is run with an ETDump."""


@dataclass(frozen=True)
class Written:
    runnable: str
    """The file that the backend's device runs."""
    deployable: str | None
    is_delegated: bool


class Backend:
    """ExecuTorch's plain recipe. An adapter overrides what its backend does differently."""

    title: ClassVar[str]
    how_to_keep_in_float: ClassVar[str] = ""
    cpu_title: ClassVar[str] = "ExecuTorch's portable kernel"
    """Who is at fault for an operator that is not delegated."""
    has_int64: ClassVar[bool] = True
    """If not, an int64 tensor inside the delegate is tapped as the int32 that it really is."""

    def __init__(self, target: Target, purpose: Purpose, is_dynamic: bool) -> None:
        self.target, self.purpose, self.is_dynamic = target, purpose, is_dynamic
        self.natives: list[NativeTensor] = []
        """What the delegates of a recorded program dump from their inside, once it is lowered."""

    def partitioner_code(self) -> str:
        """How a user's own script makes the partitioner."""
        return f"{self.target.partitioner_class}()"

    def recipe(self) -> Recipe:
        return Recipe()

    def how_to_exclude(self, model: str, handle: int) -> str:
        selection = yaml.safe_dump(
            {"handles": handle, "models": model},
            default_flow_style=True,
            width=math.inf,
            allow_unicode=True,
        )
        return f"give the target 'rules: {{keep_on_cpu: {selection.strip()}}}'"

    @staticmethod
    def traits(partitioner: Partitioner) -> Traits:
        return Traits()

    def quantizer(self) -> Quantizer:
        raise NotImplementedError(f"{self.title} has no quantized precision")

    def adjust_observers(self, prepared: GraphModule) -> None:
        """What the backend's recipe does between prepare_pt2e and calibration."""

    def partitioner(self) -> Partitioner:
        return _TakesNothing()

    def rewrite(self, program: ExportedProgram) -> ExportedProgram:
        """The backend's own passes on the ATen program."""
        return program

    def edge_options(self, program: ExportedProgram) -> dict[str, Any]:
        return {}

    # With gradients on, ExecuTorch refuses a mutable buffer whose update depends on a weight.
    @torch.no_grad()
    def to_edge(
        self, program: ExportedProgram, partitioner: Partitioner | None
    ) -> EdgeProgramManager:
        partitioners = None if partitioner is None else [partitioner]
        with following_replacements():
            program = self.rewrite(program)
            return to_edge_transform_and_lower(
                program,
                partitioner=partitioners,
                generate_etrecord=self.purpose == "recorded",
                **self.edge_options(program),
            )

    @torch.no_grad()
    def to_executorch(self, edge: EdgeProgramManager, **config: Any) -> ExecutorchProgramManager:
        if self.target.initialize_buffers:
            buffers = list(edge.exported_program().graph_signature.inputs_to_buffers)
            config["passes"] = [InitializedMutableBufferPass(buffers)]
        return edge.to_executorch(ExecutorchBackendConfig(**config))

    def write(self, edge: EdgeProgramManager, folder: Path, **config: Any) -> Written:
        is_delegated = has_delegates(edge)
        with (folder / PTE).open("wb") as file:
            self.to_executorch(edge, **config).write_to_file(file)
        return Written(PTE, PTE, is_delegated)

    def fusions(self) -> Fusions:
        return Fusions()

    def refusals(
        self, partitioner: Partitioner, program: ExportedProgram
    ) -> contextlib.AbstractContextManager[dict[Node, str]]:
        """Collects the partitioner's own reasons for the nodes that it leaves out."""
        return contextlib.nullcontext({})

    def device(self) -> Device:
        """Where a program with this backend's delegates runs."""
        return Host()


class _TakesNothing(Partitioner):
    def partition(self, exported_program: ExportedProgram) -> PartitionResult:
        return PartitionResult(exported_program, {})


def has_delegates(edge: EdgeProgramManager) -> bool:
    calls = call_nodes(edge.exported_program().graph_module)
    return any(node.target is executorch_call_delegate for node in calls)


def load_backend(target: Target, purpose: Purpose = "shipped", is_dynamic: bool = False) -> Backend:
    adapter: type[Backend] = pkgutil.resolve_name(target.adapter)
    return adapter(target, purpose, is_dynamic)
