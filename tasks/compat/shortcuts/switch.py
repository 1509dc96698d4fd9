"""Decides whether shortcuts are taken, and takes them for a block. It imports torch only then."""

import contextlib
import functools
import gc
import os
import re
from collections.abc import Iterator, Mapping
from importlib import metadata

SWITCH = "OPGAP_SHORTCUTS"
NEWEST_RELEASE = "1.6.0", "2.15.0"
CHECKED_RELEASES = {NEWEST_RELEASE, ("1.4.1", "2.13.0")}
"""Of ExecuTorch and torch."""
# Tracing makes many objects that live until the job ends, and each collection walks them again.
_OBJECTS_PER_COLLECTION = 50_000
_version = functools.cache(metadata.version)


def why_no_shortcuts(versions: Mapping[str, str] | None = None) -> str | None:
    """Without `versions`, in this process."""
    if os.environ.get(SWITCH, "").lower() in ("0", "off", "no", "false"):
        return f"{SWITCH} is {os.environ[SWITCH]}"
    if (found := release(versions)) not in CHECKED_RELEASES:
        return f"they were not checked against executorch {found[0]} with torch {found[1]}"
    return None


def release(versions: Mapping[str, str] | None = None) -> tuple[str, ...]:
    libraries = "executorch", "torch"
    found = (_version(it) if versions is None else versions.get(it, "") for it in libraries)
    # As in 2.15.0+cpu, the end names a build of the same release, but a commit names a fork.
    return tuple(re.sub(r"\+(cpu|cu\d+|rocm[\d.]+|xpu)$", "", it) for it in found)


@contextlib.contextmanager
def shortcuts() -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        if not why_no_shortcuts():
            from opgap.tasks.compat.shortcuts import (
                composites,
                fake_tensors,
                lazy_code,
                lookups,
                retracing,
                views,
            )

            undo.callback(gc.set_threshold, *gc.get_threshold())
            gc.set_threshold(_OBJECTS_PER_COLLECTION)
            for shortcut in (composites, fake_tensors, lazy_code, lookups, retracing, views):
                undo.enter_context(shortcut.installed())
        yield


def for_throwaway_programs() -> contextlib.AbstractContextManager[None]:
    if why_no_shortcuts():
        return contextlib.nullcontext()
    from opgap.tasks.compat.shortcuts import few_operators

    return few_operators.installed()


@contextlib.contextmanager
def running_users_code() -> Iterator[None]:
    """It may trace or script its GraphModules in ways that read their code, so that is made."""
    if why_no_shortcuts():
        yield
        return
    from opgap.tasks.compat.shortcuts import lazy_code

    with lazy_code.suspended():
        yield
