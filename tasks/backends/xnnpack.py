"""The XNNPACK delegate."""

import contextlib
import functools
import logging
from collections.abc import Iterator
from typing import Any

from executorch.backends.xnnpack._passes.decompose_batch_norm import DecomposeBatchNorm
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.backends.xnnpack.quantizer import xnnpack_quantizer_utils
from executorch.backends.xnnpack.quantizer.xnnpack_quantizer import (
    XNNPACKQuantizer,
    get_symmetric_quantization_config,
)
from executorch.exir import EdgeProgramManager
from executorch.exir.backend.partitioner import Partitioner
from executorch.exir.backend.utils import WhyNoPartition
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node
from torchao.quantization.pt2e.quantizer import Quantizer

from opgap.configs.targets import XnnpackTarget
from opgap.tasks.backends.base import Backend
from opgap.tasks.backends.decomposing import skipping_idle_decompositions
from opgap.tasks.backends.recipe import Recipe, lowering_with
from opgap.tasks.graphs.fusions import CLAMPS, Fusions, is_convolution
from opgap.tasks.graphs.operators import base_name, is_batch_norm, is_dequantize
from opgap.tasks.partition.context.traits import Traits

_CLAMPED = ("add", "sub", "mul", "linear", *CLAMPS)
_PADS = ("pad", "constant_pad_nd")
_CONFIG_LOGGERS = "executorch.backends.xnnpack.partition.config."
_annotate_conv_bn = xnnpack_quantizer_utils._do_annotate_conv_bn


def _annotate_only_with_batch_norms(module: GraphModule, *others: Any, **named: Any) -> Any:
    """The quantizer takes seconds to export patterns that cannot match without a batch norm."""
    if any(map(is_batch_norm, module.graph.nodes)):
        return _annotate_conv_bn(module, *others, **named)
    # All that the original would have done.
    module.graph.eliminate_dead_code()
    module.recompile()
    return []


xnnpack_quantizer_utils._do_annotate_conv_bn = _annotate_only_with_batch_norms


class Xnnpack(Backend):
    title = "XNNPACK"
    how_to_keep_in_float = (
        "Calibrate on more typical samples, or let 'opgap fix' choose layers to quantize"
        " dynamically or to leave in float."
    )
    target: XnnpackTarget

    @staticmethod
    def traits(partitioner: Partitioner) -> Traits:
        return Traits(clusters=functools.partial(_clusters, partitioner))

    def quantizer(self) -> Quantizer:
        config = get_symmetric_quantization_config(
            is_per_channel=self.target.per_channel, is_dynamic=self.target.activations == "dynamic"
        )
        return XNNPACKQuantizer().set_global(config)

    def partitioner(self) -> Partitioner:
        return XnnpackPartitioner()

    def to_edge(
        self, program: ExportedProgram, partitioner: Partitioner | None
    ) -> EdgeProgramManager:
        if self.purpose == "recorded":
            # The Inspector follows each node back through every step to the program that was given.
            return super().to_edge(program, partitioner)
        with skipping_idle_decompositions(self.purpose == "shipped"):
            return super().to_edge(program, partitioner)

    def recipe(self) -> Recipe:
        target, package = self.target, "from executorch.backends.xnnpack"
        imports = [
            Recipe.imports,
            f"{package}.partition.xnnpack_partitioner import XnnpackPartitioner",
        ]
        if target.is_quantized:
            names = "XNNPACKQuantizer, get_symmetric_quantization_config"
            imports.append(f"{package}.quantizer.xnnpack_quantizer import {names}")
        options = (
            f"is_per_channel={target.per_channel}, is_dynamic={target.activations == 'dynamic'}"
        )
        return Recipe(
            imports="\n".join(imports),
            quantizer="quantizer = XNNPACKQuantizer()\n"
            f"quantizer.set_global(get_symmetric_quantization_config({options}))",
            lower=lowering_with(self.partitioner_code()),
        )

    def fusions(self) -> Fusions:
        return Fusions(self._fuses)

    def _fuses(self, operator: Node, reader: Node) -> bool:
        name = base_name(operator)
        if is_batch_norm(reader):
            return is_convolution(operator) or name == "linear"
        if base_name(reader) in CLAMPS:
            return is_convolution(operator) or is_batch_norm(operator) or name in _CLAMPED
        # A pad before a quantized convolution has no quantize until the delegate adds one.
        return name in _PADS and self.target.is_quantized and is_convolution(reader)

    @contextlib.contextmanager
    def refusals(
        self, partitioner: Partitioner, program: ExportedProgram
    ) -> Iterator[dict[Node, str]]:
        reasons: dict[Node, str] = {}

        def note(record: logging.LogRecord) -> bool:
            if isinstance(record.msg, WhyNoPartition):
                reasons.setdefault(record.msg.node, record.msg.reason)
            return record.levelno > logging.DEBUG

        names = [
            name for name in logging.root.manager.loggerDict if name.startswith(_CONFIG_LOGGERS)
        ]
        with contextlib.ExitStack() as undo:
            for logger in map(logging.getLogger, names):
                undo.callback(logger.setLevel, logger.level)
                undo.callback(logger.removeFilter, note)
                logger.setLevel(logging.DEBUG)
                logger.addFilter(note)
            yield reasons


def _clusters(partitioner: XnnpackPartitioner, program: ExportedProgram) -> Iterator[list[Node]]:
    for match in partitioner.get_matched_nodes_from_configs(program):
        # In float, an activation can run without the operator that it was matched with.
        if any(map(is_dequantize, match)):
            yield match
    for node in filter(is_batch_norm, program.graph.nodes):
        if not DecomposeBatchNorm.can_decompose_batch_norm(node, program):
            yield [node.all_input_nodes[0], node]
