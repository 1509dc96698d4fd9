"""Notes what each tensor of QNN's own dump is, as QNN's graph is built."""

import contextlib
from collections.abc import Iterator
from typing import Any

from executorch.backends.qualcomm.utils import constants
from torch.export import ExportedProgram
from torch.fx import Node

from opgap.tasks.compat import patches
from opgap.tasks.graphs.delegation.costs import shape_of
from opgap.tasks.graphs.encoding import Encoding, NativeTensor
from opgap.tasks.graphs.operators import is_getitem


def noting_native_tensors(natives: list[NativeTensor]) -> contextlib.AbstractContextManager[object]:
    def noting(build: Any, program: ExportedProgram, *arguments: Any) -> Any:
        # The passes that come next add layout changes and conversions, some with copied handles.
        own = {node.name for node in program.graph.nodes}
        wrappers = build(program, *arguments)
        for node in program.graph.nodes:
            if node.op == "call_function":
                if node.name not in own:
                    node.meta.pop("debug_handle", None)
                natives.extend(_describe(node))
        return wrappers

    return patches.QNN_BUILD_OPERATORS.around(noting)


def _describe(node: Node) -> Iterator[NativeTensor]:
    for index, name in node.meta.get(constants.QCOM_TENSOR_NAME, {}).items():
        getitems = (user for user in node.users if is_getitem(user) and user.args[1] == index)
        holder = next(getitems, node)
        order = holder.meta.get(constants.QCOM_AXIS_ORDER) or node.meta.get(
            constants.QCOM_AXIS_ORDER
        )
        yield NativeTensor(
            name=name,
            et_debug_handle=node.meta.get("debug_handle"),
            output_index=index,
            shape=shape_of(holder) or (),
            axis_order=order or (),
            encoding=_encoding(holder),
        )


def _encoding(node: Node) -> Encoding | None:
    given = node.meta.get(constants.QCOM_QUANT_ATTRS) or {}
    if not isinstance(given.get(constants.QCOM_SCALE), float):
        return None
    return Encoding(
        scale=given[constants.QCOM_SCALE],
        zero_point=given[constants.QCOM_ZERO_POINT],
        low=given[constants.QCOM_QUANT_MIN],
        high=given[constants.QCOM_QUANT_MAX],
    )
