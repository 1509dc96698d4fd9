"""The XNNPACK delegate."""

import contextlib
import functools
import logging
import re
from collections.abc import Iterator
from functools import partial

from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.backends.xnnpack.quantizer.xnnpack_quantizer import (
    XNNPACKQuantizer,
    get_symmetric_quantization_config,
)
from executorch.exir.backend.canonical_partitioners.config_partitioner import format_target_name
from executorch.exir.backend.partitioner import Partitioner
from executorch.exir.backend.utils import WhyNoPartition
from torch.export import ExportedProgram
from torch.fx import Node
from torchao.quantization.pt2e.quantizer import Quantizer

from opgap.configs.precisions import BF16, FP16, FP32, INT8, Precision, lowest
from opgap.tasks.backends.base import Backend, Refusals
from opgap.tasks.backends.lowering import Lowering, to_executorch
from opgap.tasks.backends.xnnpack.shortcuts import (
    skipping_batch_norm_patterns,
    skipping_idle_decompositions,
    skipping_the_deprecation_check,
)
from opgap.tasks.backends.xnnpack.target import FOUR_BITS, XnnpackTarget
from opgap.tasks.backends.xnnpack.weights import quantize_in_four_bits
from opgap.tasks.compat.xnnpack import takes_batch_norm_alone
from opgap.tasks.devices.board_runner import Table
from opgap.tasks.graphs.delegation.traits import Traits
from opgap.tasks.graphs.fusions import CLAMPS, Fusions, is_convolution
from opgap.tasks.graphs.operators import (
    base_name,
    call_nodes,
    first_tensor,
    is_batch_norm,
    is_dequantize,
    is_getitem,
    is_quantization,
)
from opgap.tasks.graphs.scalars import is_symbolic
from opgap.tasks.graphs.tensors import dtype_name

_CLAMPED = ("add", "sub", "mul", "linear", *CLAMPS)
# Each delegate starts with this, and the offset of its graph. The numbers are from its schema.fbs.
_HEADER = re.compile(rb"\0{4}XH00..(.{4})", re.DOTALL)
_VALUES, _QUANTIZED_VALUE, _DATATYPES = 2, 2, {2: FP16, 14: BF16}
_FUSED_ACTIVATION = "XNN_FUSED_ACTIVATION"
_PADS = ("pad", "constant_pad_nd")
_CONFIG_LOGGERS = "executorch.backends.xnnpack.partition.config."


def make_quantizer(is_per_channel: bool, is_dynamic: bool) -> Quantizer:
    config = get_symmetric_quantization_config(is_per_channel=is_per_channel, is_dynamic=is_dynamic)
    return XNNPACKQuantizer().set_global(config)


def make_partitioner(program: ExportedProgram, **options: bool) -> Partitioner:
    return XnnpackPartitioner(**options)


class Xnnpack(Backend):
    target: XnnpackTarget

    @staticmethod
    def clamp_on(node: Node) -> tuple[float, float] | None:
        fused = node.meta.get(_FUSED_ACTIVATION)
        return fused and (float(fused.output_min), float(fused.output_max))

    @staticmethod
    def traits(partitioner: Partitioner) -> Traits:
        return Traits(clusters=functools.partial(_clusters, partitioner))

    @staticmethod
    def precision_in(program: bytes, compile_specs: dict[str, bytes]) -> Precision:
        found = {FP32}
        for header in _HEADER.finditer(program):
            graph = Table(program, header.start() + int.from_bytes(header[1], "little"))
            for value in graph.tables(_VALUES):
                is_quantized = value.byte(0) == _QUANTIZED_VALUE
                found.add(INT8 if is_quantized else _DATATYPES.get(value.table(1).byte(0), FP32))
        return lowest(found)

    def partitioner_code(self) -> str:
        return f"XnnpackPartitioner({'enable_bf16=True' * (self.target.numerics == BF16)})"

    def lowering(self) -> Lowering:
        if self.target.precision == FOUR_BITS.name:
            options = self.target.model_dump(include={"group_size", "embedding"})
            # Only this turns a quantized embedding into an operator that the runtime has.
            is_float = self.target.embedding == "float"
            fuses = {} if is_float else {"do_quant_fusion_and_const_prop": True}
            return Lowering(
                quantize_weights=partial(quantize_in_four_bits, **options),
                partitioner=make_partitioner,
                to_executorch=partial(to_executorch, **fuses),
            )
        if self.target.numerics == BF16:
            return Lowering(partitioner=partial(make_partitioner, enable_bf16=True))
        per_channel, is_dynamic = self.target.per_channel, self.target.activations == "dynamic"
        quantizer = partial(make_quantizer, is_per_channel=per_channel, is_dynamic=is_dynamic)
        return Lowering(quantizer=quantizer, partitioner=make_partitioner)

    @contextlib.contextmanager
    def shortcuts(self, step: str) -> Iterator[None]:
        # The Inspector follows each node back through every step to the program that was given.
        if step == "to_edge" and self.purpose != "recorded":
            # Only now, since it needs the release that it was checked against.
            from opgap.tasks.compat.shortcuts.idle_passes import skipping_idle_passes

            is_stock = type(self) is Xnnpack and not self.own_lowering
            with (
                skipping_idle_decompositions(self.purpose == "shipped", is_stock),
                skipping_idle_passes(),
                skipping_the_deprecation_check(),
            ):
                yield
        else:
            with skipping_batch_norm_patterns():
                yield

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
    def noting_refusals(self, refusals: Refusals) -> Iterator[None]:
        reasons = refusals.reasons

        def note(record: logging.LogRecord) -> bool:
            if isinstance(record.msg, WhyNoPartition):
                reasons.setdefault(record.msg.node, record.msg.reason)
            return record.levelno > logging.DEBUG

        names = [it for it in logging.root.manager.loggerDict if it.startswith(_CONFIG_LOGGERS)]
        with contextlib.ExitStack() as undo:
            for logger in map(logging.getLogger, names):
                undo.callback(logger.setLevel, logger.level)
                undo.callback(logger.removeFilter, note)
                logger.setLevel(logging.DEBUG)
                logger.addFilter(note)
            yield
        known = getattr(refusals.partitioner, "target_partitioner_configs", None)
        for node in call_nodes(refusals.program.graph_module):
            if reasons.get(node) == "invalid dtype":
                reasons[node] = _what_is_invalid(node)
            elif known and not (is_getitem(node) or is_quantization(node)):
                name = format_target_name(getattr(node.target, "__name__", ""))
                if name not in known:
                    lacking = name.removesuffix(".default")
                    reasons.setdefault(node, f"XNNPACK's delegate has no operator for {lacking}")


def _what_is_invalid(node: Node) -> str:
    if any(map(is_symbolic, node.all_input_nodes)):
        return "XNNPACK does not take it with a size that is known only at run time"
    tensors = map(first_tensor, (*node.all_input_nodes, node))
    dtypes = dict.fromkeys(dtype_name(it.dtype) for it in tensors if it is not None)
    return f"XNNPACK does not take it with the dtypes {', '.join(dtypes)}, or with an empty tensor"


def _clusters(partitioner: XnnpackPartitioner, program: ExportedProgram) -> Iterator[list[Node]]:
    for match in partitioner.get_matched_nodes_from_configs(program):
        # In float, an activation can run without the operator that it was matched with.
        if any(map(is_dequantize, match)):
            yield match
    for node in filter(is_batch_norm, program.graph.nodes):
        if not takes_batch_norm_alone(node, program):
            yield [node.all_input_nodes[0], node]
