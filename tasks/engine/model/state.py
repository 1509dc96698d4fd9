"""Puts a model back as it was loaded, so that no run of it leaves a trace in the next."""

import contextlib
import copy
import random
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch.nn.modules.lazy import LazyModuleMixin

from opgap.tasks.engine.model.held import HeldState

_TORCHS_OWN = frozenset(vars(torch.nn.Module())) - {"_buffers"}


@contextlib.contextmanager
def state_restored(module: torch.nn.Module) -> Iterator[list[str]]:
    """Restores buffers and attributes. The list then names the attributes that had changed."""
    # A lazy module has to keep the parameters that its first run creates.
    parts = [
        (path, part)
        for path, part in module.named_modules()
        if not isinstance(part, LazyModuleMixin)
    ]
    saved = [_Snapshot(_attributes(part)) for _, part in parts]
    held, changed = HeldState(module), list[str]()
    try:
        yield changed
    finally:
        changed += held.restore()
        for (path, part), snapshot in zip(parts, saved, strict=True):
            now = _attributes(part)
            names = snapshot.restore_into(now)
            for name in _attributes(part).keys() - now.keys():
                del vars(part)[name]
            vars(part).update(now)
            if not type(part).__module__.startswith("torch."):
                changed += (f"{path}.{name}".lstrip(".") for name in names if name != "_buffers")


def _attributes(part: torch.nn.Module) -> dict[str, Any]:
    return {name: value for name, value in vars(part).items() if name not in _TORCHS_OWN}


class _Snapshot:
    """A dictionary's values, and the contents of those that can change in place."""

    def __init__(self, values: dict[Any, Any]) -> None:
        self._values = dict(values)
        self._contents = {name: _contents_of(value) for name, value in values.items()}

    def restore_into(self, values: dict[Any, Any]) -> list[Any]:
        """Returns the keys that had changed."""
        changed = [name for name in values if name not in self._values]
        for name, value in self._values.items():
            was_refilled = _refill(value, self._contents[name])
            if was_refilled or name not in values or values[name] is not value:
                changed.append(name)
        if changed:
            values.clear()
            values.update(self._values)
        return changed


def _contents_of(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.detach().clone()
    if type(value) is dict:
        return _Snapshot(value)
    return copy.copy(value) if isinstance(value, list | deque) else None


def _refill(value: Any, contents: Any) -> bool:
    if isinstance(contents, _Snapshot):
        return bool(contents.restore_into(value))
    if isinstance(contents, torch.Tensor):
        if torch.equal(value, contents):
            return False
        value.data = contents.clone()
        return True
    if contents is None or list(map(id, value)) == list(map(id, contents)):
        return False
    value.clear()
    value.extend(contents)
    return True


def seed_everything() -> None:
    """A model with random weights is then the same model every night."""
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)


@contextlib.contextmanager
def left_as_found(modules: Iterable[Any]) -> Iterator[None]:
    """For an export in the user's own process."""
    with contextlib.ExitStack() as undo:
        undo.enter_context(torch.random.fork_rng(devices=[]))
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        mha = torch.backends.mha
        undo.callback(mha.set_fastpath_enabled, mha.get_fastpath_enabled())
        for module in modules:
            for part in module.modules() if isinstance(module, torch.nn.Module) else ():
                undo.callback(setattr, part, "training", part.training)
        yield
