"""What opgap needs of ExecuTorch that has no public name. It imports none of ExecuTorch."""

import sys
from operator import attrgetter
from typing import Any
from unittest.mock import patch

EDGE_OPERATORS = "executorch.exir.dialects._ops"
# A program's external weights. Its own way to write them chooses the files' names.
tensor_data_of = attrgetter("_tensor_data")
# An ETRecord gives these only to ExecuTorch's Inspector.
representative_inputs_of = attrgetter("_representative_inputs")
instruction_maps_of = attrgetter(
    "_debug_handle_map", "_delegate_map", "_instruction_id_to_num_outs_map"
)


def lowering_within(wrapper: Any, lower: Any) -> Any:
    """A backend's wrapper makes its own partitioner, and takes no other."""
    return patch.object(sys.modules[wrapper.__module__], "to_edge_transform_and_lower", lower)


def constant_methods_of(edge: Any) -> dict[str, Any]:
    return dict(edge._config_methods or {})
