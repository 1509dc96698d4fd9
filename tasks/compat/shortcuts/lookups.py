"""Tables that torch builds again and again from what never changes."""

import contextlib
import functools
import typing
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

from torch._export import utils
from torch._export.serde import schema, serialize
from torch.export import decomp_utils, exported_program


@contextlib.contextmanager
def installed() -> Iterator[None]:
    # Loading a .pt2 evaluates a class's annotations again for each of its instances.
    own_typing = {**vars(typing), "get_type_hints": lambda kind, globalns: _schema_hints(kind)}
    with (
        patch.object(decomp_utils, "_collect_all_valid_cia_ops", _collect_composite_operators),
        patch.object(exported_program, "_collect_all_valid_cia_ops", _collect_composite_operators),
        patch.object(serialize, "typing", SimpleNamespace(**own_typing)),
    ):
        yield


@functools.cache
def _schema_hints(kind: type) -> dict[str, Any]:
    return typing.get_type_hints(kind, globalns=vars(schema))


def _collect_composite_operators() -> Any:
    """torch lists the dispatcher's operators again for each of some forty namespaces."""
    utils._materialize_cpp_cia_ops()
    with patch.object(utils, "_materialize_cpp_cia_ops", lambda: None):
        return utils._collect_all_valid_cia_ops()
