"""How a program nests its arguments and its result. opgap works on them flat."""

import json
from collections.abc import Iterable
from typing import Any

from torch.export import ExportedProgram

from opgap.tasks.compat.pytorch import pytree


def nesting_of(program: ExportedProgram) -> tuple[str, str] | None:
    """None if it has a class without a serialized name."""
    try:
        inputs, outputs = map(pytree.treespec_dumps, program.call_spec)
    except NotImplementedError:
        return None
    return inputs, outputs


def declare_nesting(program: ExportedProgram, nesting: tuple[str, str]) -> None:
    stand_in_for_classes(nesting)
    signature = program.module_call_graph[0].signature
    assert signature is not None
    signature.in_spec, signature.out_spec = map(pytree.treespec_loads, nesting)


def stand_in_for_classes(nestings: Iterable[str]) -> None:
    """For those that the serialized nestings name, and this process has not imported."""
    pending = [json.loads(text)[1] for text in nestings]
    while pending:
        spec = pending.pop()
        pending += spec["children_spec"]
        if spec["type"] and spec["type"] not in pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE:
            _register_stand_in(spec["type"])


def _register_stand_in(name: str) -> None:
    """Only the field names of an output's class matter, so the class itself need not be at hand."""

    class StandIn:
        def __init__(self, values: Any, context: Any) -> None:
            self.values, self.context = list(values), context

        def with_keys(self) -> tuple[list[tuple[Any, Any]], Any]:
            # A dataclass saves its fields and those that are None. A ModelOutput saves its keys.
            is_dataclass = self.context and isinstance(self.context[0], list)
            fields = self.context[0] if is_dataclass else self.context
            keys = map(pytree.GetAttrKey, fields or map(str, range(len(self.values))))
            return list(zip(keys, self.values, strict=False)), self.context

    pytree.register_pytree_node(
        StandIn,
        lambda instance: (instance.values, instance.context),
        StandIn,
        serialized_type_name=name,
        flatten_with_keys_fn=StandIn.with_keys,
    )
