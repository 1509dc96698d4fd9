"""Which calls of a lowering are watched. Nothing here imports torch before the user's code does."""

import contextlib
import functools
import threading
from collections.abc import Callable
from operator import attrgetter
from typing import TYPE_CHECKING, Any

from opgap.configs.backends import installed_backends
from opgap.tasks.compat.import_hooks import ImportHooks
from opgap.tasks.compat.patches import PROGRAM_MODULE

if TYPE_CHECKING:
    from opgap.tasks.engine.capture.lowerings import Lowerings

_PT2E = "torchao.quantization.pt2e.quantize_pt2e"
_WATCHED = {
    "torch.export:export": "export",
    "torch.export:load": "exports.load",
    "torch.fx.passes.infra.pass_base:PassBase.__call__": "exports.loose_pass",
    "torchao.quantization.quant_api:quantize_": "exports.quantize_weights",
    f"{_PT2E}:prepare_pt2e": "prepare",
    f"{_PT2E}:prepare_qat_pt2e": "prepare",
    f"{_PT2E}:convert_pt2e": "exports.convert",
    f"{PROGRAM_MODULE}:to_edge": "to_edge",
    f"{PROGRAM_MODULE}:to_edge_transform_and_lower": "to_edge",
    f"{PROGRAM_MODULE}:EdgeProgramManager.transform": "step",
    f"{PROGRAM_MODULE}:EdgeProgramManager.to_backend": "step",
    f"{PROGRAM_MODULE}:EdgeProgramManager.to_executorch": "to_executorch",
}
_WRAPPER = "wrapper"


def watch(watcher: Callable[[], "Lowerings"]) -> ImportHooks:
    """For the rest of the process. `watcher` is asked for at the first call that is watched."""
    hooks, watcher, inside = ImportHooks(), functools.cache(watcher), threading.local()

    def hook(method: str, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        outer = getattr(inside, "method", None)
        # A step's own steps are its business, except for those that a backend's wrapper takes.
        if outer and not (outer == _WRAPPER and method in ("export", "to_edge")):
            return original(*args, **kwargs)
        inside.method = method
        try:
            return attrgetter(method)(watcher())(original, *args, **kwargs)
        finally:
            inside.method = outer

    for function, method in _WATCHED.items():
        hooks.wrap(function, functools.partial(hook, method))
    for backend in installed_backends().values():
        for function in backend.entry_points:
            hooks.wrap(function, functools.partial(hook, _WRAPPER))
        for function in backend.quantizing_entry_points:
            hooks.wrap(function, functools.partial(hook, "exports.quantize_at_once"))
        if backend.set_up and backend.package_to_set_up:
            hooks.before_import(backend.package_to_set_up, functools.partial(_try, backend.set_up))
    return hooks


def _try(set_up: Callable[[], None]) -> None:
    """The user's code may not need the vendor's libraries, or may bring its own."""
    with contextlib.suppress(ImportError):
        set_up()
