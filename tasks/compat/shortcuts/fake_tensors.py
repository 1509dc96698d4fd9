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
from typing_extensions import Self

_validate_cache_key, _call_function = FakeTensorMode._validate_cache_key, Interpreter.call_function
LITERALS = {int, float, bool, str, type(None)}
LITERALS |= {torch.dtype, torch.memory_format, torch.layout, torch.device}
_AFFINE = {"choose_qparams_affine", "quantize_affine", "dequantize_affine"}
# ExecuTorch copies the operators that a partitioner wants whole.
_AFFINE_IN = {"torchao", "EDGE_DO_NOT_DECOMP"}
_CPU = torch.device("cpu")


class _Result(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int | torch.SymInt, ...]
    strides: tuple[int | torch.SymInt, ...]
    layout: tuple[Any, ...]


class _Identity(int):
    """Keeps its object alive, so that no other gets the same id."""

    def __new__(cls, value: object) -> Self:
        made = super().__new__(cls, id(value))
        vars(made)["value"] = value
        return made


class Unusual(Exception):
    """A call that is left to torch."""


_RESULTS: dict[tuple[Any, ...], _Result | tuple[type, list[_Result]]] = {}
"""Several come with the kind of sequence that holds them."""


@contextlib.contextmanager
def installed() -> Iterator[None]:
    with (
        patch.object(FakeTensorMode, "_validate_cache_key", _allow_quantize_operators),
        patch.object(Interpreter, "call_function", call_or_recall),
    ):
        yield


def _allow_quantize_operators(mode: FakeTensorMode, func: Any, args: Any, kwargs: Any) -> None:
    """torch caches only ATen's operators, and these are half of a quantized graph."""
    namespace, _, name = func.name().partition("::")
    if not (namespace == "quantized_decomposed" or (namespace in _AFFINE_IN and name in _AFFINE)):
        _validate_cache_key(mode, func, args, kwargs)


def call_or_recall(
    interpreter: Interpreter, target: Any, args: Any, kwargs: Any, earlier: Any = None
) -> Any:
    """As torch's own cache does, but before the dispatcher, which costs most of a call.

    `earlier` is what the node gave in the pass before. It is kept if it is still right.
    """
    tensors: list[FakeTensor] = []
    try:
        if not _is_plain_call(target):
            raise Unusual
        key = target, describe((args, *kwargs.items()), tensors), torch.get_default_dtype()
        if len({tensor.fake_mode for tensor in tensors}) != 1:
            raise Unusual
    except Unusual:
        return _call_function(interpreter, target, args, kwargs)
    if isinstance(known := _RESULTS.get(key), _Result):
        return _recalled(known, tensors, earlier)
    if known:
        return known[0](_recalled(it, tensors) for it in known[1])
    result = _call_function(interpreter, target, args, kwargs)
    with contextlib.suppress(Unusual):
        if type(result) in (tuple, list):
            # None may share its memory with another, either.
            parts = [_noted(it, [*tensors, *result[:at]]) for at, it in enumerate(result)]
            _RESULTS[key] = type(result), parts
        else:
            _RESULTS[key] = _noted(result, tensors)
    return result


def _noted(result: Any, given: list[FakeTensor]) -> _Result:
    layout = _own_layout(result, given)
    return _Result(result.dtype, tuple(result.shape), result.stride(), layout)


def _recalled(known: _Result, given: list[FakeTensor], earlier: Any = None) -> Any:
    mode = given[0].fake_mode
    is_reusable = type(earlier) is FakeTensor and earlier.fake_mode is mode
    # A tensor remembers the symbols that stand for its data, and a new one does not.
    if is_reusable and not (earlier.requires_grad or depends_on_data(mode.shape_env)):
        with contextlib.suppress(Unusual):
            if _own_layout(earlier, given) == known.layout:
                return earlier
    quietly = mode.shape_env.suppress_guards() if mode.shape_env else contextlib.nullcontext()
    with torch._C._DisableTorchDispatch(), quietly:
        meta = torch.empty_strided(known.shape, known.strides, dtype=known.dtype, device="meta")
    return FakeTensor(mode, meta, _CPU)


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


def describe(value: Any, tensors: list[FakeTensor]) -> Any:
    if type(value) in LITERALS:
        # With its type, since 1, 1.0 and True are equal and promote differently.
        return type(value), value
    if isinstance(value, list | tuple):
        return tuple([describe(item, tensors) for item in value])
    if type(value) is torch.SymInt:
        return _size(value)
    tensors.append(value)
    return _layout(value)


def _layout(value: Any) -> tuple[Any, ...]:
    """Of a fake tensor that its dtype, shape and strides describe in full."""
    if not (
        type(value) is FakeTensor
        and value.constant is None
        and value.fake_device == _CPU
        and value.layout is torch.strided
        and not (value.dtype.is_complex or value.is_neg() or value.is_nested)
        and _size(value.storage_offset()) == 0
    ):
        raise Unusual
    if value._has_symbolic_sizes_strides:
        return value.dtype, tuple(map(_size, value.shape)), tuple(map(_size, value.stride()))
    return value.dtype, tuple(value.shape), value.stride()


def _size(size: int | torch.SymInt) -> Any:
    """Comparing the symbol itself would add a guard."""
    if isinstance(size, int):
        return size
    if depends_on_data(size.node.shape_env):
        raise Unusual
    return _Identity(size.node.shape_env), size.node._expr


def depends_on_data(symbols: Any) -> bool:
    return bool(symbols and (symbols.unbacked_symint_counter or symbols.unbacked_symfloat_counter))


def _own_layout(result: Any, given: list[FakeTensor]) -> tuple[Any, ...]:
    layout = _layout(result)
    if any(result.untyped_storage() is tensor.untyped_storage() for tensor in given):
        raise Unusual
    return layout
