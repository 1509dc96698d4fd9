"""What loading a .pt2 looks up again and again, though it never changes."""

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
    # It evaluates a class's annotations again for each of its instances.
    own_typing = {**vars(typing), "get_type_hints": lambda kind, globalns: _schema_hints(kind)}
    with patch.object(serialize, "typing", SimpleNamespace(**own_typing)):
        yield


@functools.cache
def _schema_hints(kind: type) -> dict[str, Any]:
    return typing.get_type_hints(kind, globalns=vars(schema))
