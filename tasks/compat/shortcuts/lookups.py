"""What loading a .pt2 looks up again and again, though it never changes."""

import contextlib
import functools
import typing
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

from torch._export.serde import schema, serialize


@contextlib.contextmanager
def installed() -> Iterator[None]:
    # It evaluates a class's annotations again for each of its instances.
    own_typing = {**vars(typing), "get_type_hints": lambda kind, globalns: _schema_hints(kind)}
    # And it parses a symbolic size again for each tensor that has it.
    parse, parsed = serialize.GraphModuleDeserializer._parse_sym_expr, dict[Any, Any]()

    def parse_once(reader: Any, text: Any, hint: Any = None) -> Any:
        if (key := (reader.shape_env, text, hint)) not in parsed:
            parsed[key] = parse(reader, text, hint)
        return parsed[key]

    with (
        patch.object(serialize, "typing", SimpleNamespace(**own_typing)),
        patch.object(serialize.GraphModuleDeserializer, "_parse_sym_expr", parse_once),
    ):
        yield


@functools.cache
def _schema_hints(kind: type) -> dict[str, Any]:
    return typing.get_type_hints(kind, globalns=vars(schema))
