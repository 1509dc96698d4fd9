"""`opgap.Model`, which a source returns for a program of several methods."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

Drive = Callable[[Mapping[str, Callable[..., Any]]], Any]


@dataclass(frozen=True)
class Model:
    """Several methods in one program. They share the weights and buffers that their modules do.

    methods: by name, `(module, example inputs)`. A module's bound method will do for the module.
    drive: the app's own loop, which calls them as in `methods["encode"](x)`. Without it, each
        method is called on its example, in turn.
    dynamic_shapes: by method, as `torch.export.export` takes them.
    """

    methods: Mapping[str, tuple[Any, ...]]
    drive: Drive | None = None
    dynamic_shapes: Mapping[str, Any] = field(default_factory=dict)
