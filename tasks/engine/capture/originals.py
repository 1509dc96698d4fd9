"""Remembers a model's float32 layers, which a script quantizes, replaces or casts in place."""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from opgap.tasks.compat.pytorch import buffers_of, children_of, parameters_of

# Each holds a number, which goes along when the model is copied.
_QUANTIZED, _REPLACED, _CAST = "_opgap_float_layer", "_opgap_replaced", "_opgap_cast"
NARROW = (torch.float16, torch.bfloat16)
_LEAST_CORRELATION = 0.3


class Originals:
    def __init__(self) -> None:
        self._kept: list[Any] = []

    @contextlib.contextmanager
    def noting_changes(self, model: nn.Module) -> Iterator[None]:
        """Around torchao's `quantize_`."""
        before = dict(self.of(model).named_modules(remove_duplicate=False))
        held = {name: _own_objects(it) for name, it in model.named_modules(remove_duplicate=False)}
        yield
        for name, layer in model.named_modules(remove_duplicate=False):
            is_changed = [*map(id, _own_objects(layer))] != [*map(id, held.get(name, ()))]
            if name in before and is_changed:
                self._keep(layer, _QUANTIZED, before[name])

    def note_replacement(self, parent: nn.Module, name: str, layer: nn.Module | None) -> None:
        """torch calls this before it sets a module's child."""
        if torch.compiler.is_dynamo_compiling():
            return
        old = children_of(parent).get(name)
        if old is None or layer is None or old is layer or isinstance(parent, torch.fx.GraphModule):
            return
        # A script may empty the place first.
        earlier = self._noted(old, _REPLACED) if next(old.parameters(), None) is None else None
        self._keep(layer, _REPLACED, old if earlier is None else earlier)

    def note_cast(self, apply: Any, layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
        """Stands in for `Module._apply`, which `half()` and `to()` call on each layer."""
        if torch.compiler.is_dynamo_compiling():
            return apply(layer, *args, **kwargs)
        wide = {name: it.data for name, it in _own_tensors(layer) if it.dtype is torch.float32}
        result, now = apply(layer, *args, **kwargs), dict(_own_tensors(layer))
        if cast := {name: it for name, it in wide.items() if now[name].dtype in NARROW}:
            self._keep(layer, _CAST, cast)
        return result

    def is_quantized(self, model: nn.Module) -> bool:
        return any(self._float_layer(it) is not None for it in model.modules())

    def replaced_in(self, model: nn.Module) -> list[str]:
        """The paths of the layers that stand in for float ones, with other operators."""
        return [
            path
            for path, it in model.named_modules(remove_duplicate=False)
            if self._noted(it, _QUANTIZED) is None and self._float_layer(it) is not None
        ]

    def of(self, model: nn.Module) -> nn.Module:
        """With its float layers back. It shares the weights, and no later edit reaches it."""
        if isinstance(model, torch.jit.ScriptModule):
            return model
        source = model
        while (earlier := self._float_layer(source)) is not None:
            source = earlier
        made: nn.Module = object.__new__(type(source))
        vars(made).update(
            (name, copy.copy(value) if isinstance(value, dict | set) else value)
            for name, value in vars(source).items()
        )
        made.training = model.training
        for name, child in children_of(source).items():
            children_of(made)[name] = None if child is None else self.of(child)
        return made

    def in_float32(self, model: nn.Module) -> nn.Module:
        """With the weights from before the cast. Any other is widened."""
        made, wide = self.of(model), dict[int, torch.Tensor]()
        for layer in made.modules():
            noted = self._noted(layer, _CAST) or {}
            for name, tensor in _own_tensors(layer):
                # Others may have been loaded after the cast.
                if name in noted and _is_cast_of(tensor, noted[name]):
                    wide[id(tensor)] = _like(tensor, noted[name])
        for layer in made.modules():
            for table in (parameters_of(layer), buffers_of(layer), vars(layer)):
                for name, it in [*table.items()]:
                    if isinstance(it, torch.Tensor) and it.dtype in NARROW:
                        if id(it) not in wide:
                            wide[id(it)] = _like(it, it.detach().float())
                        table[name] = wide[id(it)]
        return made

    def _float_layer(self, layer: nn.Module) -> nn.Module | None:
        found: nn.Module | None = self._noted(layer, _QUANTIZED)
        if found is None and (old := self._noted(layer, _REPLACED)) is not None:
            return old if _is_quantized_form(layer, old) else None
        return found

    def _keep(self, layer: nn.Module, mark: str, value: object) -> None:
        vars(layer)[mark] = len(self._kept)
        self._kept.append(value)

    def _noted(self, layer: nn.Module, mark: str) -> Any:
        number = vars(layer).get(mark, len(self._kept))
        return self._kept[number] if number < len(self._kept) else None


class WithoutNarrowing(TorchFunctionMode):
    """For a model that casts its float32 inputs itself, as `self.model(x.half())` does."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def wide(value: Any) -> Any:
            return torch.float32 if isinstance(value, torch.dtype) and value in NARROW else value

        func = torch.Tensor.float if func in (torch.Tensor.half, torch.Tensor.bfloat16) else func
        return func(*map(wide, args), **{name: wide(it) for name, it in (kwargs or {}).items()})


def _own_objects(layer: nn.Module) -> list[object]:
    return [layer, *parameters_of(layer).values()]


def _own_tensors(layer: nn.Module) -> list[tuple[str, torch.Tensor]]:
    own = (*parameters_of(layer).items(), *buffers_of(layer).items())
    return [(name, it) for name, it in own if it is not None and not nn.parameter.is_lazy(it)]


def _is_cast_of(narrow: torch.Tensor, wide: torch.Tensor) -> bool:
    return not wide.is_meta and torch.equal(narrow, wide.to(narrow.dtype))


def _like(old: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    return nn.Parameter(values, old.requires_grad) if isinstance(old, nn.Parameter) else values


def _is_quantized_form(new: nn.Module, old: nn.Module) -> bool:
    """It has integers where the other had floats. Any other new layer is part of the model."""
    own = [it for layer in new.modules() for _, it in _own_tensors(layer)]
    coarse = [it for it in own if it.element_size() == 1 or not it.is_floating_point()]
    weights = [it for it in old.parameters() if it.is_floating_point()]
    kept = sum(it.numel() for it in new.parameters() if it.is_floating_point() and it.dim() > 1)
    return (
        any(it.dim() and it.dtype not in (torch.bool, torch.int64) for it in coarse)
        and 2 * kept < sum(it.numel() for it in weights)
        and not any(it.is_meta for it in weights)
        and _resembles(new, old)
    )


def _resembles(new: nn.Module, old: nn.Module) -> bool:
    """Not so where a checkpoint came quantized, and the float layer never had its weights."""
    weight, random = getattr(old, "weight", None), torch.Generator().manual_seed(0)
    if isinstance(old, nn.Embedding):
        given = torch.arange(min(len(old.weight), 64))[None]
    elif isinstance(weight, torch.Tensor) and weight.dim() > 1:
        inputs = weight.shape[1] * getattr(old, "groups", 1)
        extent = [4 * it for it in weight.shape[2:]]
        shape = (2, inputs, *extent) if extent else (1, 16, inputs)
        given = torch.randn(shape, generator=random).to(weight.dtype)
    else:
        return True
    with contextlib.suppress(RuntimeError, TypeError), torch.no_grad():
        pair = torch.stack([it(given).float().flatten() for it in (new, old)])
        return not abs(float(torch.corrcoef(pair)[0, 1])) < _LEAST_CORRELATION
    return True
