"""The installed backends, which are the entry points of one group, and their targets."""

import contextlib
import functools
from dataclasses import asdict
from importlib import metadata
from typing import Any

from pydantic import ValidationError, ValidationInfo

from opgap.configs.backend_target import BackendTarget
from opgap.configs.errors import Unavailable
from opgap.configs.foreign_targets import ImportedDump, OtherBackend, OwnTarget, UninstalledTarget
from opgap.configs.schema import choose, folder_of, problem
from opgap.configs.targets import IMPORTED, PROGRAM, Target

ENTRY_POINTS = "opgap.backends"
DEFAULT_TARGET = "xnnpack-fp32"


@functools.cache
def entry_points() -> dict[str, metadata.EntryPoint]:
    found = metadata.entry_points(group=ENTRY_POINTS)
    return {point.name.lower(): point for point in sorted(found, key=lambda point: point.name)}


def find_backend(name: str) -> type[BackendTarget]:
    point = entry_points()[name]
    try:
        kind: type[BackendTarget] = point.load()
        if not (issubclass(kind, BackendTarget) and kind.precisions):
            raise TypeError("it is no BackendTarget with precisions")
    except Exception as error:
        raise Unavailable(
            f"The backend '{name}' does not load from {point.value}: {error}. Upgrade or"
            " uninstall the package that brings it."
        ) from error
    return kind


def installed_backends() -> dict[str, type[BackendTarget]]:
    """Without those that do not load, so that one broken package stops no other."""
    found = {}
    for name in entry_points():
        with contextlib.suppress(Unavailable):
            found[name] = find_backend(name)
    return found


def target_names() -> dict[str, dict[str, str]]:
    """The backend and the precision that each name such as xnnpack-int8 stands for."""
    return {
        f"{name}-{precision.name}": {"backend": name, "precision": precision.name}
        for name, kind in installed_backends().items()
        for precision in kind.precisions
    }


def target_of(backend: str, **options: Any) -> BackendTarget:
    return find_backend(backend).model_validate({"backend": backend, **options})


def delegate_target(delegate_id: str | None) -> BackendTarget | None:
    """The default target of the backend that has this delegate."""
    owners = (name for name, it in installed_backends().items() if it.delegate_id == delegate_id)
    return next(map(target_of, owners), None)


def as_found(
    own: OwnTarget, backend: str, precision: str, input_dtype: str | None
) -> BackendTarget:
    """The target as one of the backend that it turned out to use."""
    fields = {name: getattr(own, name) for name in Target.model_fields}
    fields.update(backend=backend, precision=precision)
    target = installed_backends().get(backend, OtherBackend).model_construct(**fields)
    target._own_cast = input_dtype  # noqa: SLF001
    return target


def parse_target(value: Any, info: ValidationInfo) -> Target:
    """A target from its name, or from a mapping with its options."""
    if isinstance(value, Target):
        return value
    if isinstance(value, dict) and folder_of(info) is None:
        return _restore(value)
    try:
        return _parse_written(value, info)
    except Unavailable as error:
        raise problem(str(error)) from None


def _parse_written(value: Any, info: ValidationInfo) -> Target:
    if isinstance(value, str):
        if (backend := value.lower().rpartition("-")[0]) in entry_points():
            find_backend(backend)
        names = target_names()
        value = names[choose(value, names, "target")]
    if not isinstance(value, dict):
        raise problem(f"a target is a name such as {DEFAULT_TARGET}, or a mapping with 'backend'.")
    if {"recipe", PROGRAM} & {key.lower() for key in value}:
        return OwnTarget.model_validate(value, context=info.context)
    written = next((item for key, item in value.items() if key.lower() == "backend"), None)
    if written is None:
        known = {field for kind in installed_backends().values() for field in kind.model_fields}
        for key in value:
            choose(key, sorted(known), "field", key)
        raise problem(f"'backend' is missing. Choose from: {', '.join(entry_points())}.")
    kind = find_backend(choose(written, entry_points(), "backend", "backend"))
    return kind.model_validate(value, context=info.context)


def store_target(target: Target) -> dict[str, Any]:
    """With what a report needs of the backend's description, which may be uninstalled by then."""
    if isinstance(target, UninstalledTarget):
        return target.stored
    fields = target.model_dump(mode="json")
    own = [it for it in target.lowering_options() if it in fields.keys() - Target.model_fields]
    return {**fields, "numerics": asdict(target.numerics), "own_options": own}


def _restore(stored: dict[str, Any]) -> Target:
    fields = {name: it for name, it in stored.items() if name not in ("numerics", "own_options")}
    if fields["backend"] == IMPORTED:
        return ImportedDump.model_validate(fields)
    if fields.get("lowered_by"):
        return OwnTarget.model_validate(fields)
    # Another version of the backend may have other options.
    with contextlib.suppress(KeyError, Unavailable, ValidationError):
        return target_of(**fields)
    shared = {name: value for name, value in fields.items() if name in Target.model_fields}
    return UninstalledTarget(**shared, stored=stored)
