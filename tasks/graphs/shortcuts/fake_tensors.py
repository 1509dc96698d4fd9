"""Works out an operator's shapes once, where every pass and verifier would do it again."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from executorch.exir.dialects.edge._ops import EdgeOpOverload
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx import Interpreter

_validate_cache_key, _call_function = FakeTensorMode._validate_cache_key, Interpreter.call_function
_LITERALS = (int, float, bool, str, type(None), torch.dtype, torch.memory_format, torch.layout)
_CPU = torch.device("cpu")


class _Layout(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _Unusual(Exception):
    """A call that is left to torch."""


_RESULTS: dict[tuple[Any, ...], _Layout] = {}


@contextlib.contextmanager
def installed() -> Iterator[None]:
    with (
        patch.object(FakeTensorMode, "_validate_cache_key", _allow_quantize_operators),
        patch.object(Interpreter, "call_function", _call_or_recall),
    ):
        yield


def _allow_quantize_operators(mode: FakeTensorMode, func: Any, args: Any, kwargs: Any) -> None:
    """torch caches only ATen's operators, and these are half of a quantized graph."""
    if not (isinstance(func, OpOverload) and func.namespace == "quantized_decomposed"):
        _validate_cache_key(mode, func, args, kwargs)


def _call_or_recall(interpreter: Interpreter, target: Any, args: Any, kwargs: Any) -> Any:
    """As torch's own cache does, but before the dispatcher, which costs most of a call."""
    tensors: list[FakeTensor] = []
    try:
        if not _is_plain_call(target):
            raise _Unusual
        key = target, _describe((args, *kwargs.items()), tensors), torch.get_default_dtype()
        if len({tensor.fake_mode for tensor in tensors}) != 1:
            raise _Unusual
    except _Unusual:
        key = None
    if key and (known := _RESULTS.get(key)):
        with torch._C._DisableTorchDispatch():
            meta = torch.empty_strided(known.shape, known.strides, dtype=known.dtype, device="meta")
        return FakeTensor(tensors[0].fake_mode, meta, _CPU)
    result = _call_function(interpreter, target, args, kwargs)
    if key and _is_plain(result) and not _shares_memory(result, tensors):
        _RESULTS[key] = _layout(result)
    return result


def _is_plain_call(target: Any) -> bool:
    """Nothing traces it or differentiates it, and it changes no argument."""
    is_watched = torch._C._len_torch_function_stack() or torch.is_grad_enabled()
    modes = map(torch._C._get_dispatch_stack_at, range(torch._C._len_torch_dispatch_stack()))
    return (
        not is_watched
        and isinstance(target, OpOverload | EdgeOpOverload)
        and not target._schema.is_mutable
        and all(isinstance(mode, FakeTensorMode) for mode in modes)
    )


def _describe(value: Any, tensors: list[FakeTensor]) -> Any:
    if type(value) in _LITERALS:
        # With its type, since 1, 1.0 and True are equal and promote differently.
        return type(value), value
    if isinstance(value, list | tuple):
        return tuple([_describe(item, tensors) for item in value])
    if not _is_plain(value):
        raise _Unusual
    tensors.append(value)
    return _layout(value)


def _is_plain(value: Any) -> bool:
    """A fake tensor that its dtype, shape and strides describe in full."""
    return (
        type(value) is FakeTensor
        and value.constant is None
        and not (value._has_symbolic_sizes_strides or value.dtype.is_complex)
        and value.fake_device == _CPU
        and value.layout is torch.strided
        and not (value.storage_offset() or value.is_neg())
    )


def _layout(tensor: FakeTensor) -> _Layout:
    return _Layout(tensor.dtype, tuple(tensor.shape), tensor.stride())


def _shares_memory(result: FakeTensor, tensors: list[FakeTensor]) -> bool:
    return any(result.untyped_storage() is tensor.untyped_storage() for tensor in tensors)
