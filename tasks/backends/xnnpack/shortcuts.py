"""Spares XNNPACK's quantizer and lowering the tracing that would change nothing."""

import contextlib
from typing import Any

from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind
from torch.fx import GraphModule

from opgap.tasks.compat import patches
from opgap.tasks.graphs.operators import call_nodes, is_batch_norm
from opgap.tasks.graphs.tags import HANDLE, get_tag


def skipping_idle_decompositions(
    is_shipped: bool, is_stock: bool
) -> contextlib.AbstractContextManager[object]:
    """ExecuTorch starts with an empty table, which only functionalizes.

    opgap has done just that. A table that has none of the program's operators would only trace it
    once more. That may rearrange symbolic sizes, writes and subgraphs, so a shipped program that
    has any goes through it. So does one that other steps than the stock ones may have edited.
    """

    def run(
        decompose: Any,
        program: ExportedProgram,
        decomp_table: Any = None,
        *others: Any,
        **named: Any,
    ) -> Any:
        calls = list(call_nodes(program.graph_module))
        # The patterns that a backend exports for itself have no handles, and are not functional.
        if decomp_table is not None and any(get_tag(node, HANDLE) for node in calls):
            operators = set(decomp_table.keys())
            is_idle = operators.isdisjoint(it.target for it in calls)
            if not operators or (is_idle and (not is_shipped or (is_stock and _is_plain(program)))):
                return program
        return decompose(program, decomp_table, *others, **named)

    return patches.RUN_DECOMPOSITIONS.around(run)


def _is_plain(program: ExportedProgram) -> bool:
    outputs = program.graph_signature.output_specs
    return not (
        program.range_constraints
        or program.graph.find_nodes(op="get_attr")
        or any(spec.kind is not OutputKind.USER_OUTPUT for spec in outputs)
    )


def skipping_the_deprecation_check() -> contextlib.AbstractContextManager[object]:
    """For a warning that only a log would show, the partitioner looks through every module."""
    return patches.XNNPACK_IS_DEPRECATED_CALL.replaced(lambda partitioner: False)


def skipping_batch_norm_patterns() -> contextlib.AbstractContextManager[object]:
    """The quantizer takes seconds to export patterns that cannot match without a batch norm."""

    def run(annotate: Any, module: GraphModule, *others: Any, **named: Any) -> Any:
        if any(map(is_batch_norm, module.graph.nodes)):
            return annotate(module, *others, **named)
        # All that the original would have done.
        module.graph.eliminate_dead_code()
        module.recompile()
        return []

    return patches.XNNPACK_CONV_BN.around(run)
