"""The Python state of plain objects that modules hold, such as transformers' caches."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import torch

_DEEPEST, _LONGEST = 5, 4096


class HeldState:
    """Which object each attribute, key and place refers to. No tensor is copied."""

    def __init__(self, module: torch.nn.Module) -> None:
        self._module = module
        self._saved: dict[int, tuple[str, Any, Any]] = {}
        for path, part in module.named_modules():
            for name in (name for name, it in vars(part).items() if _is_plain(it)):
                self._note(f"{path}.{name}".lstrip("."), vars(part)[name], 0)

    def restore(self) -> list[str]:
        """Returns the attributes whose objects had changed."""
        changed = []
        for name, container, contents in self._saved.values():
            if _identities(container) != _identities(contents):
                changed.append(name)
                container.clear()
                (container.update if isinstance(container, dict) else container.extend)(contents)
        return [*dict.fromkeys(changed)]

    @contextlib.contextmanager
    def as_it_was(self) -> Iterator[None]:
        now = HeldState(self._module)
        self.restore()
        try:
            yield
        finally:
            now.restore()

    def _note(self, name: str, value: Any, depth: int) -> None:
        container = vars(value) if _is_plain(value) else value
        is_new = type(container) in (dict, list) and id(container) not in self._saved
        if is_new and len(container) <= _LONGEST and depth < _DEEPEST:
            self._saved[id(container)] = name, container, container.copy()
            for inner in container.values() if isinstance(container, dict) else container:
                self._note(name, inner, depth + 1)


def _is_plain(value: Any) -> bool:
    library = str(type(value).__module__).partition(".")[0]
    is_own = library != "torch" and library not in sys.stdlib_module_names
    is_data = not isinstance(value, torch.nn.Module | torch.Tensor | type)
    return is_own and is_data and hasattr(value, "__dict__")


def _identities(container: Any) -> list[Any]:
    pairs = container.items() if isinstance(container, dict) else enumerate(container)
    return [(key, id(value)) for key, value in pairs]
