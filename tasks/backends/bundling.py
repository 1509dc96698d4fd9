"""Turns a partitioned program into the backend's IR for each delegate, and a .pte for the rest."""

import copy
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar, cast

import torch
from executorch.exir import EdgeProgramManager
from executorch.exir.delegate import executorch_call_delegate
from executorch.exir.lowered_backend_module import LoweredBackendModule
from torch.export import ExportedProgram
from torch.export.graph_signature import (
    InputKind,
    InputSpec,
    OutputKind,
    OutputSpec,
    TensorArgument,
)
from torch.fx import Node

from opgap.artifacts.files import IR_BUNDLE, PTE
from opgap.configs.errors import USE_A_DEVICE
from opgap.tasks.backends.base import Backend, Written
from opgap.tasks.compat.edge_dialect import edge_ops
from opgap.tasks.devices.bundles import BundlePort, IrDevice, IrPartition, Wiring
from opgap.tasks.graphs.operators import call_nodes, producer, results_of
from opgap.tasks.graphs.saving import flatten_signature
from opgap.tasks.graphs.tensors import dtype_name


class IrBackend(Backend):
    """Nothing on this machine runs its delegates, but something runs what they are made from."""

    interpreter: ClassVar[type[IrDevice]]

    @property
    def makes_program(self) -> bool:
        """Whether its delegates are the real ones, so that a .pte of them could be deployed."""
        return self.purpose == "shipped"

    def ir_of(self, delegate: LoweredBackendModule) -> tuple[bytes, Collection[str]]:
        """Also the names of the inputs and outputs that have axis 1 last there."""
        raise NotImplementedError

    def obstacles(self, program: ExportedProgram) -> Iterator[str]:
        for call, _ in self.delegates_in(program):
            values = [node.meta.get("val") for node in (*_arguments(call)[1:], *call.users)]
            if call.graph is not program.graph:
                yield "one of them is inside a cond or a loop"
            elif not all(map(_has_fixed_shape, values)):
                yield "one of them has a size that is only known at run time"
            elif any(it is not None and it.dtype == torch.bfloat16 for it in values):
                yield "one of them takes or returns bfloat16"

    def delegates_in(self, program: ExportedProgram) -> list[tuple[Node, LoweredBackendModule]]:
        calls = (
            it for it in call_nodes(program.graph_module) if it.target is executorch_call_delegate
        )
        found = (
            (it, getattr(it.graph.owning_module, str(_arguments(it)[0].target))) for it in calls
        )
        return [pair for pair in found if pair[1].backend_id == self.target.delegate_id]

    def write(self, edge: EdgeProgramManager, folder: Path, **config: Any) -> Written:
        programs = {name: edge.exported_program(name) for name in sorted(edge.methods)}
        if not any(map(self.delegates_in, programs.values())):
            return super().write(edge, folder, **config)
        # From a copy, since to_executorch() changes the program that it is given.
        whole = self.makes_program and super().write(copy.deepcopy(edge), folder, **config)
        if why := next((it for one in programs.values() for it in self.obstacles(one)), None):
            said = f"No interpreter can run the partitions here, since {why}. {USE_A_DEVICE}"
            self.interpreter.write(folder / IR_BUNDLE, Wiring(obstacle=said), (), b"")
        else:
            cut = [pair for name in programs for pair in self._cut_out(name, programs[name])]
            wiring, models = Wiring(partitions=[it for it, _ in cut]), [it for _, it in cut]
            self.interpreter.write(
                folder / IR_BUNDLE, wiring, models, self.write_rest(edge, **config)
            )
        return Written(IR_BUNDLE, PTE if whole else None, bool(whole and whole.has_data))

    def write_rest(self, edge: EdgeProgramManager, **config: Any) -> bytes:
        """The .pte of what is left without the delegates."""
        return bytes(self.to_executorch(edge, **config, external_constants=False).buffer)

    def device(self) -> IrDevice:
        return self.interpreter()

    def _cut_out(self, method: str, program: ExportedProgram) -> list[tuple[IrPartition, bytes]]:
        """In place: a delegate's inputs become outputs of the program, and its outputs inputs."""
        graph, signature = program.graph, program.graph_signature
        delegates, cut = self.delegates_in(program), []
        waves = _waves(program, {call for call, _ in delegates})
        for call, delegate in delegates:
            attribute, *inputs = _arguments(call)
            model, channels_last = self.ir_of(delegate)
            getitems = dict(sorted((producer(user)[1], user) for user in call.users))
            names = delegate.original_module.graph_signature
            partition = IrPartition(
                method=method,
                wave=waves[call],
                inputs=_ports(names.user_inputs, dict(enumerate(inputs)), channels_last),
                outputs=_ports(names.user_outputs, getitems, channels_last),
            )
            cut.append((partition, model))
            # The call may go on to write to a buffer or an input that a delegate has read.
            if signature.buffers_to_mutate or signature.user_inputs_to_mutate:
                inputs = [_copy_before(call, node) for node in inputs]
            graph.output_node().args = ((*results_of(graph), *inputs),)
            signature.output_specs.extend(
                OutputSpec(OutputKind.USER_OUTPUT, TensorArgument(it.name), None) for it in inputs
            )
            for getitem in getitems.values():
                _make_input(program, getitem)
            graph.erase_node(call)
            graph.erase_node(attribute)
            delattr(program.graph_module, str(attribute.target))
        program.graph_module.recompile()
        flatten_signature(program)
        return cut


def _arguments(call: Node) -> tuple[Node, ...]:
    """The delegate, then its inputs."""
    return cast(tuple[Node, ...], call.args)


def _has_fixed_shape(value: object) -> bool:
    return isinstance(value, torch.Tensor) and all(isinstance(it, int) for it in value.shape)


def _waves(program: ExportedProgram, calls: Collection[Node]) -> dict[Node, int]:
    """How many delegates have to run, one after another, before each node can."""
    waves: dict[Node, int] = {}
    for node in program.graph.nodes:
        before = (waves[source] + (source in calls) for source in node.all_input_nodes)
        waves[node] = max(before, default=0)
    return waves


def _ports(
    names: Sequence[str], nodes: dict[int, Node], channels_last: Collection[str]
) -> list[BundlePort]:
    return [
        BundlePort(
            name=names[index],
            index=index,
            shape=node.meta["val"].shape,
            dim_order=node.meta["val"].dim_order(),
            dtype=dtype_name(node.meta["val"].dtype),
            is_channels_last=names[index] in channels_last,
        )
        for index, node in nodes.items()
    ]


def _copy_before(call: Node, node: Node) -> Node:
    with call.graph.inserting_before(call):
        copied = call.graph.call_function(edge_ops.edge.aten.clone.default, (node,))
    copied.meta["val"] = node.meta["val"].clone()
    return copied


def _make_input(program: ExportedProgram, node: Node) -> None:
    graph = program.graph
    with graph.inserting_after(graph.find_nodes(op="placeholder")[-1]):
        placeholder = graph.placeholder(f"from_ir_{node.name}")
    value: torch.Tensor = node.meta["val"]
    placeholder.meta["val"] = value
    node.replace_all_uses_with(placeholder)
    program.graph_signature.replace_all_uses(node.name, placeholder.name)
    program.graph_signature.input_specs.append(
        InputSpec(InputKind.USER_INPUT, TensorArgument(placeholder.name), None)
    )
    graph.erase_node(node)
