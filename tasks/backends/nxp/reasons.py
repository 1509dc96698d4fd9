"""Why NXP's partitioner leaves a node out. It logs nothing, so its own checks are asked again."""

import contextlib
from collections.abc import Iterator
from typing import Any

from executorch.backends.nxp.backend.edge_program_converter import EdgeProgramToIRConverter
from executorch.backends.nxp.neutron_partitioner import (
    NXP_DO_NOT_DELEGATE,
    NeutronPartitioner,
    supported_ops,
)
from torch.export import ExportedProgram
from torch.fx import Node

from opgap.tasks.backends.base import Refusals
from opgap.tasks.compat import patches
from opgap.tasks.compat.nxp import checks_of
from opgap.tasks.graphs.operators import call_nodes, is_helper
from opgap.tasks.graphs.tags import DELEGATION_TAG


def weights_of(partitioner: NeutronPartitioner, program: ExportedProgram) -> Any:
    state = partitioner.post_quantization_state_dict
    return EdgeProgramToIRConverter.map_inputs_to_parameters(program, state)


@contextlib.contextmanager
def collect_refusals(refusals: Refusals) -> Iterator[None]:
    partitioner, program, reasons = refusals.partitioner, refusals.program, refusals.reasons

    def noting(has_compute: Any, partition: Any, weights: Any) -> bool:
        if has_compute(partition, weights):
            return True
        for node in partition.nodes:
            if not is_helper(node):
                reasons[node] = "NXP's partitioner found that its partition computes nothing"
        return False

    with patches.NXP_HAS_COMPUTE.around(noting, on=partitioner):
        yield
    weights = weights_of(partitioner, program)
    for node in call_nodes(program.graph_module):
        if not (is_helper(node) or DELEGATION_TAG in node.meta or node in reasons):
            reasons[node] = _reason(partitioner, program, node, weights)


def _reason(
    partitioner: NeutronPartitioner, program: ExportedProgram, node: Node, weights: Any
) -> str:
    converter, options = supported_ops.get(node.target), partitioner.custom_delegation_options
    if node.graph is not program.graph:
        return "NXP's partitioner does not look inside control flow"
    if converter is None:
        return "Neutron has no converter for this operator"
    if "cluster" not in node.meta:
        return "NeutronQuantizer did not quantize all its inputs and outputs"
    if node.meta.get(NXP_DO_NOT_DELEGATE):
        return "NXP's converter does not accept it alone, or at the border of its partition"
    takes_layout, fits_ir, fits_target = checks_of(converter)
    if not takes_layout(node):
        return "NXP's converter does not accept its tensor layout"
    if not fits_ir(node, weights, options):
        return "Neutron's IR cannot express it with these arguments"
    spec = partitioner.neutron_target_spec
    if not fits_target(node, spec, weights, options):
        return f"the {spec.get_name()} does not support it with these shapes, types or arguments"
    return "NXP's partitioner refused the operator that it is clustered with"
