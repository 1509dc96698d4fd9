"""Every decomposition lists torch's composite operators, and gives each some twenty kernels.

For a small graph that takes longer than the decomposition itself.
"""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from typing import Any
from unittest.mock import patch

import torch
from torch._export import utils
from torch.export import decomp_utils, exported_program

_override, _materialize = (
    exported_program._override_composite_implicit_decomp,
    utils._materialize_cpp_cia_ops,
)
_may_be_preserved = functools.cache(utils._check_valid_to_preserve)
# As dicts, from which others are made without hashing each key again.
_AUTOGRAD = dict.fromkeys(exported_program._AUTOGRAD_ALIAS_BACKEND_KEYS_TO_OVERRIDE)
_BACKENDS = dict.fromkeys(exported_program._BACKEND_KEYS_TO_OVERRIDE)


@contextlib.contextmanager
def installed() -> Iterator[None]:
    with (
        patch.object(decomp_utils, "_collect_all_valid_cia_ops", _collect),
        patch.object(exported_program, "_collect_all_valid_cia_ops", _collect),
        patch.object(exported_program, "_override_composite_implicit_decomp", _override_at_once),
    ):
        yield


def _collect() -> Any:
    """torch lists the dispatcher's operators again for each of some forty namespaces."""
    names = torch._C._dispatch_get_registrations_for_dispatch_key("CompositeImplicitAutograd")
    _materialize_once(frozenset(names))
    with patch.multiple(
        utils, _materialize_cpp_cia_ops=lambda: None, _check_valid_to_preserve=_may_be_preserved
    ):
        return utils._collect_all_valid_cia_ops()


@functools.lru_cache(1)
def _materialize_once(names: frozenset[str]) -> None:
    _materialize()


@contextlib.contextmanager
def _override_at_once(rules: Mapping[Any, Any]) -> Iterator[None]:
    """torch still sets each rule, and afterwards puts back all that an operator had."""
    usual = {op: utils._get_decomp_for_cia(op) for op in rules}
    with contextlib.ExitStack() as undo:
        with patch.multiple(
            exported_program,
            _AUTOGRAD_ALIAS_BACKEND_KEYS_TO_OVERRIDE=[],
            _BACKEND_KEYS_TO_OVERRIDE=[],
        ):
            undo.enter_context(_override(rules))
        for op, kernel in usual.items():
            refusal = exported_program.autograd_not_implemented(op, deferred_error=True)
            added = dict.fromkeys(_AUTOGRAD, refusal) | dict.fromkeys(_BACKENDS, kernel)
            op.py_kernels.update(added | op.py_kernels)
        yield
