"""What a rerun takes from its sweep file, as that is now."""

from collections.abc import Sequence

from opgap.artifacts.report.wording import listed
from opgap.artifacts.runs.folder import Header
from opgap.artifacts.runs.progress import Progress
from opgap.configs.errors import ConfigError
from opgap.configs.sweep import Sweep
from opgap.configs.targets import Target

_SETTINGS_READ_AGAIN = (
    "workers",
    "timeout_s",
    "search_s",
    "memory_gb",
    "tap_memory_mb",
    "ray",
    "python",
    "cpu",
)
_JUDGING = "min_sqnr_db", "margins", "fail_on", "taps"


def refreshed(
    header: Header, inherited: list[Progress], takes_edits: bool
) -> tuple[Sweep, list[Progress], str | None]:
    """The stored sweep, with what its file now says about resources and about the failed models.

    That is where a user fixes a time-out or a wrong path before a rerun. With `takes_edits`, it
    has the other edits too. It comes with the results that still hold, and with a warning.
    """
    try:
        current = header.request.load()
    except ConfigError as error:
        warning = f"The sweep no longer loads, so it is used as it was stored. {error}"
        return header.sweep, inherited, warning
    kept = _with_resources(header.sweep, current, inherited)
    sweep = _with_edits(kept, current) if takes_edits else kept
    inherited = [
        progress if then == now else Progress()
        for progress, then, now in zip(inherited, kept.cells(), sweep.cells(), strict=True)
    ]
    # A fix has changed its targets itself.
    return sweep, inherited, None if header.is_fix else _what_is_ignored(sweep, current)


def _with_resources(stored: Sweep, current: Sweep, inherited: Sequence[Progress]) -> Sweep:
    results = zip(stored.cells(), inherited, strict=True)
    names = {cell.model.name for cell, progress in results if progress.export is None}
    edited = {model.name: model for model in current.models if model.name in names}
    update = {name: getattr(current, name) for name in _SETTINGS_READ_AGAIN}
    update["environments"] = {
        name: current.environments.get(name, it) for name, it in stored.environments.items()
    }
    update["models"] = tuple(edited.get(model.name, model) for model in stored.models)
    now = {target.name: target for target in current.targets}
    update["targets"] = tuple(_reconnected(it, now.get(it.name)) for it in stored.targets)
    return stored.model_copy(update=update)


def _reconnected(stored: Target, current: Target | None) -> Target:
    """With the device and runtime that the file has now, where the stored program suits them."""
    if (
        current is None
        or type(current) is not type(stored)
        or bool(current.device) != bool(stored.device)
    ):
        return stored
    return stored.model_copy(update={it: getattr(current, it) for it in current.device_options})


def _with_edits(stored: Sweep, current: Sweep) -> Sweep:
    update = {name: getattr(current, name) for name in _JUDGING}
    for kind in ("models", "targets"):
        now = {it.name: it for it in getattr(current, kind)}
        update[kind] = tuple(now.get(it.name, it) for it in getattr(stored, kind))
    return stored.model_copy(update=update)


def _what_is_ignored(used: Sweep, current: Sweep) -> str | None:
    known = [it.model_dump() for it in (*used.models, *used.targets)]
    now = [it.model_dump() for it in (*current.models, *current.targets)]
    names = [it["name"] for it in now if it not in known]
    names += (it for it in _JUDGING if getattr(used, it) != getattr(current, it))
    if not names:
        return None
    return (
        f"The sweep file has changed in {listed(names)}, which this run leaves out. A new run of"
        " the sweep takes that up."
    )
