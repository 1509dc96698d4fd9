"""Copies a node directly, where each of ExecuTorch's passes would trace it.

A lowering has some thirty such passes, and most of them change few nodes or none.
"""

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any
from unittest.mock import patch

from executorch.exir import pass_base
from executorch.exir.delegate import executorch_call_delegate
from executorch.exir.dialects.edge._ops import EdgeOpOverload
from executorch.exir.pass_base import NodeMetadata, ProxyValue, _ExportPassBase
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import Interpreter, Node, Proxy
from torch.fx.traceback import get_current_meta

from opgap.tasks.compat.shortcuts.fake_tensors import (
    LITERALS,
    Unusual,
    call_or_recall,
    depends_on_data,
    describe,
)

_trace = _ExportPassBase._fx
# Earlier releases keep the old node's.
_bindings_of = getattr(pass_base, "compute_unbacked_bindings", lambda symbols, result: None)
_DELEGATES: weakref.WeakKeyDictionary[Any, tuple[Any, Any]] = weakref.WeakKeyDictionary()
"""What each was last called with, and what it gave."""


@contextlib.contextmanager
def installed() -> Iterator[None]:
    with (
        patch.object(_ExportPassBase, "_fx", _add_node),
        patch.object(_ExportPassBase.ExportInterpreter, "run_node", _run_node),
    ):
        yield


def _run_node(interpreter: Any, node: Node) -> Any:
    """ExecuTorch would first print the whole node, for messages."""
    interpreter.node, interpreter.callback.node_debug_str = node, node.name
    return Interpreter.run_node(interpreter, node)


def _add_node(
    own: Any, kind: str, target: Any, args: Any, kwargs: Any, meta: NodeMetadata
) -> ProxyValue:
    if target is executorch_call_delegate:
        with patch.object(own.interpreter, "call_function", _call_delegate):
            return _trace(own, kind, target, args, kwargs, meta)
    try:
        if not (isinstance(target, OpOverload | EdgeOpOverload) and type(args) is tuple):
            raise Unusual
        values, nodes = _split(args)
        named = {name: _split(it) for name, it in kwargs.items()}
    except Unusual:
        return _trace(own, kind, target, args, kwargs, meta)
    tracer, options = own.tracer, {name: it[0] for name, it in named.items()}
    result = call_or_recall(own.interpreter, target, values, options, meta.data.get("val"))
    is_aten = isinstance(target, OpOverload)
    name = tracer.graph._target_to_str(target.overloadpacket.__name__) if is_aten else None
    # The tracer only adds what the old node knew, and where it came from.
    maker = tracer.graph if meta.data.keys() >= get_current_meta().keys() else tracer
    node = maker.create_node(kind, target, nodes, {key: it[1] for key, it in named.items()}, name)
    node.meta.update(meta.data)
    symbols = own.fake_tensor_mode and own.fake_tensor_mode.shape_env
    if symbols and (bindings := _bindings_of(symbols, result)):
        node.meta["unbacked_bindings"] = bindings
    if type(result) is FakeTensor:
        node.meta.update(val=result, tensor_meta=None)
    else:
        tracer.set_metadata(node, result)
    return ProxyValue(result, Proxy(node, tracer))


def _call_delegate(target: Any, args: Any, kwargs: Any) -> Any:
    """For the shapes of its outputs, each pass would run all of its operators again."""
    delegate, tensors = args[0], list[FakeTensor]()
    try:
        given = describe((args[1:], *kwargs.items()), tensors), [it.fake_mode for it in tensors]
    except Unusual:
        return target(*args, **kwargs)
    is_stable = tensors and not depends_on_data(tensors[0].fake_mode.shape_env)
    if not is_stable or _DELEGATES.get(delegate, [None])[0] != given:
        _DELEGATES[delegate] = given, target(*args, **kwargs)
    return _DELEGATES[delegate][1]


def _split(argument: Any) -> tuple[Any, Any]:
    """As the operator takes it, and as the graph does."""
    if type(argument) is ProxyValue:
        return argument.data, argument.proxy.node
    if type(argument) in LITERALS:
        return argument, argument
    if not (isinstance(argument, list) or type(argument) is tuple):
        raise Unusual
    pairs, kind = [*map(_split, argument)], type(argument)
    return kind([it[0] for it in pairs]), kind([it[1] for it in pairs])
