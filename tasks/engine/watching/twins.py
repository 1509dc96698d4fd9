"""Remembers the float layers that torchao's `quantize_` changes in place."""

import contextlib
import copy
from collections.abc import Iterator

import torch

_FLOAT_LAYER = "_opgap_float_layer"


class Twins:
    def __init__(self) -> None:
        self._layers: list[torch.nn.Module] = []

    @contextlib.contextmanager
    def noting_changes(self, model: torch.nn.Module) -> Iterator[None]:
        before = dict(self.of(model).named_modules(remove_duplicate=False))
        held = {name: _holdings(it) for name, it in model.named_modules(remove_duplicate=False)}
        yield
        for name, layer in model.named_modules(remove_duplicate=False):
            if name in before and list(map(id, _holdings(layer))) != list(
                map(id, held.get(name, ()))
            ):
                # A number, which goes along when the model is copied.
                vars(layer)[_FLOAT_LAYER] = len(self._layers)
                self._layers.append(before[name])

    def is_quantized(self, model: torch.nn.Module) -> bool:
        return any(map(self._is_known, model.modules()))

    def of(self, model: torch.nn.Module) -> torch.nn.Module:
        """With its float layers back. It shares the weights, and no later edit reaches it."""
        if isinstance(model, torch.jit.ScriptModule):
            return model
        source = self._layers[vars(model)[_FLOAT_LAYER]] if self._is_known(model) else model
        twin = object.__new__(type(source))
        vars(twin).update(
            (name, copy.copy(value) if isinstance(value, dict | set) else value)
            for name, value in vars(source).items()
        )
        twin.training = model.training
        for name, child in source._modules.items():
            twin._modules[name] = None if child is None else self.of(child)
        return twin

    def _is_known(self, layer: torch.nn.Module) -> bool:
        return bool(vars(layer).get(_FLOAT_LAYER, len(self._layers)) < len(self._layers))


def _holdings(layer: torch.nn.Module) -> list[object]:
    return [layer, *layer._parameters.values()]
