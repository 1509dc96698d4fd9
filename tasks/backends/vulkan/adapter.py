"""The Vulkan delegate's lowering, fusions and reasons."""

import contextlib
import ctypes
import functools
import logging
import os
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from executorch.backends.vulkan import patterns
from executorch.backends.vulkan.partitioner.vulkan_partitioner import VulkanPartitioner
from executorch.exir import EdgeProgramManager, ExecutorchProgramManager
from executorch.exir.backend.partitioner import Partitioner
from torch.export import ExportedProgram
from torch.fx import Node

from opgap.configs.precisions import FP16, FP32, Precision
from opgap.tasks.backends.base import Backend, Refusals
from opgap.tasks.backends.lowering import Lowering, Step, load
from opgap.tasks.backends.vulkan.readback import check_delegates
from opgap.tasks.backends.vulkan.runtime import vulkan_host
from opgap.tasks.backends.vulkan.target import RUNTIME_VARIABLE, VulkanTarget
from opgap.tasks.compat import patches
from opgap.tasks.devices.base import Device
from opgap.tasks.devices.drivers import use_driver
from opgap.tasks.graphs.delegation.partition import Partition
from opgap.tasks.graphs.delegation.traits import Traits
from opgap.tasks.graphs.fusions import CLAMPS, Fusions, is_convolution
from opgap.tasks.graphs.operators import base_name, is_batch_norm
from opgap.tasks.graphs.tags import DELEGATION_TAG

# Importing the backend makes the root logger list every operator of every delegate.
logging.getLogger().setLevel(logging.WARNING)
_cached = functools.cache(functools.cache)
"""Gives each function one cache, however often it is asked."""


def make_partitioner(program: ExportedProgram, options: dict[str, bool]) -> Partitioner:
    return VulkanPartitioner(options)


def load_on_vulkan(edge: Any, write_program: Callable[[], Path], driver: str | None) -> Any:
    """ExecuTorch's wheel has no Vulkan runtime, so this loads one that was built against it."""
    program = write_program()
    use_driver(driver)
    ctypes.CDLL(os.environ[RUNTIME_VARIABLE])
    return load(edge, lambda: program)


class Vulkan(Backend):
    script_needs = f"its Vulkan backend as a shared library, named in {RUNTIME_VARIABLE}"
    target: VulkanTarget

    def partitioner_code(self) -> str:
        return f"VulkanPartitioner({self._options or ''})"

    @staticmethod
    def traits(partitioner: Partitioner) -> Traits:
        writes_in_place = partitioner.options.get("alias_buffer_mutations")
        return Traits(rules=() if writes_in_place else (returns_its_state,), clusters=_clusters)

    @staticmethod
    def precision_in(program: bytes, compile_specs: dict[str, bytes]) -> Precision:
        return FP16 if any(compile_specs.get("force_fp16", b"")) else FP32

    def lowering(self) -> Lowering:
        return Lowering(partitioner=partial(make_partitioner, options=self._options))

    @contextlib.contextmanager
    def shortcuts(self, step: str) -> Iterator[None]:
        """It exports its patterns for the partitioner and for every delegate, seconds each time."""
        with contextlib.ExitStack() as undo:
            for pattern in patterns.fusable_patterns.values():
                if export := pattern.get_graphs_fn:
                    undo.enter_context(
                        patches.VULKAN_PATTERN_GRAPHS.replaced(_cached(export), on=pattern)
                    )
            yield

    def to_executorch(self, edge: EdgeProgramManager, **config: Any) -> ExecutorchProgramManager:
        lowered = super().to_executorch(edge, **config)
        check_delegates(lowered.executorch_program)
        return lowered

    def script_loader(self) -> Step:
        return partial(load_on_vulkan, driver=self.target.driver_manifests())

    def fusions(self) -> Fusions:
        return Fusions(_fuses)

    def noting_refusals(self, refusals: Refusals) -> contextlib.AbstractContextManager[object]:
        """Its log does not name the nodes, so each reason is caught on its way there."""

        def note(checker: Any, node: Node, reason: str) -> None:
            refusals.reasons.setdefault(node, f"Vulkan's partitioner says: {reason}")

        return patches.VULKAN_SKIP.replaced(note)

    def device(self) -> Device:
        return vulkan_host(self.target)

    @property
    def _options(self) -> dict[str, bool]:
        options = {
            "force_fp16": self.target.numerics == FP16,
            # Else it takes operators that cannot resize, which are right only at the bound.
            "require_dynamic_shapes": self.is_dynamic,
        }
        return {name: True for name, is_set in options.items() if is_set}


def returns_its_state(node: Node, partition: Partition) -> str | None:
    """A delegate that owns a buffer declares its update as an output, which the call lacks."""
    signature = partition.program.graph_signature
    buffer = signature.buffers_to_mutate.get(node.name)
    owned = (
        signature.inputs_to_buffers.get(source.name)
        for member in (partition.nodes if buffer else ())
        for source in member.all_input_nodes
        if source.meta.get(DELEGATION_TAG)
    )
    if buffer is None or buffer not in owned:
        return None
    return f"the runtime cannot hand back the mutated buffer '{buffer}', so the CPU updates it"


def _fuses(operator: Node, reader: Node) -> bool:
    if is_batch_norm(reader):
        return is_convolution(operator)
    follows_convolution = is_batch_norm(operator) and is_convolution(operator.all_input_nodes[0])
    return base_name(reader) in CLAMPS and (is_convolution(operator) or follows_convolution)


def _clusters(program: ExportedProgram) -> Iterator[list[Node]]:
    """It takes a pattern as a whole, and may have no kernel for the parts."""
    for match in patterns.get_all_fusable_subgraphs(program.graph_module):
        yield [node for node in match.all_nodes if isinstance(node, Node)]
