"""Decides what `opgap gc` removes."""

import contextlib
import functools
import re
from collections import Counter
from dataclasses import dataclass
from datetime import datetime, timedelta, timezone

from opgap.artifacts.runs.folder import RUNS, DamagedRecord, Header, RunFolder
from opgap.artifacts.runs.progress import entries_in
from opgap.artifacts.store.local import BLOBS, DRAFTS, Store, folder_of
from opgap.configs.errors import ConfigError, NotFoundError

_FOLDER = re.compile(r"(runs/\d{8}-\d{6}-[0-9a-f]{6}|drafts/[0-9a-f]{32}|\w+/[0-9a-f]{24})(?=/)")
_LONGEST_RUN = timedelta(hours=24)


@dataclass(frozen=True)
class Pruning:
    runs: list[str]
    folders: list[str]
    """Those runs' folders, then the entries, blobs and drafts that no other run needs."""
    freed_bytes: int
    kept_bytes: int
    kept_runs: int
    live_runs: list[str]
    """While there are any, entries stay: a live run may use one that it has not yet recorded."""

    def carry_out(self, store: Store) -> None:
        for folder in self.folders:
            store.remove(folder)


def plan_pruning(store: Store, older_than: timedelta | None, most_bytes: int | None) -> Pruning:
    sizes = _own_folders(store)
    runs = RunFolder.all(store)
    live = [run for run in runs if _may_be_live(run)]
    folders_of = functools.cache(functools.partial(_with_its_blobs, store))
    needs = {
        run: {run.folder}.union(*map(folders_of, _entries(run)))
        for run in runs
        if run in live or run.exists()
    }
    headers = {run: header for run in needs if (header := _readable_header(run))}
    protected = {*live, *_latest_of_each_sweep(headers)}
    pins = {run: _find(store, header.sweep.baseline) for run, header in headers.items()}
    protected |= {
        pin for run in protected & headers.keys() if (pin := _pinned_in_file(store, headers[run]))
    }
    protected |= {it for run in protected & headers.keys() for it in _baselines_of_its_gate(run)}
    users = Counter(folder for folders in needs.values() for folder in folders)
    kept = {run: headers[run].started if run in headers else run.started for run in needs}
    kept_bytes = sum(sizes[folder] for folder in users)
    now = datetime.now(timezone.utc)
    # Oldest first, and again from the start once a removal has released a pinned run.
    while True:
        pinned = {pins.get(run) for run in kept}
        too_large = most_bytes is not None and kept_bytes > most_bytes
        doomed = (
            run
            for run, started in kept.items()
            if run not in protected
            and run not in pinned
            and (too_large or (older_than is not None and now - started > older_than))
        )
        if (run := next(doomed, None)) is None:
            break
        del kept[run]
        users.subtract(needs[run])
        kept_bytes -= sum(sizes[folder] for folder in needs[run] if not users[folder])
    removed = [run for run in needs if run not in kept]
    folders = dict.fromkeys(run.folder for run in removed)
    if not live:
        folders |= dict.fromkeys(sorted(folder for folder in sizes if not users[folder]))
    freed = sum(sizes[folder] for folder in folders)
    ids = [[run.id for run in runs] for runs in (removed, live)]
    return Pruning(ids[0], list(folders), freed, sizes.total() - freed, len(kept), ids[1])


def _own_folders(store: Store) -> Counter[str]:
    """With their sizes. A store may hold other things too, so a kind has to show a manifest."""
    sizes: Counter[str] = Counter()
    for path, size in store.file_sizes().items():
        if found := _FOLDER.match(path):
            sizes[found[1]] += size
    kinds = {RUNS, DRAFTS, BLOBS}
    for folder in sizes:
        if (kind := folder_of(folder)) not in kinds and (manifest := store.manifest(folder)):
            kinds |= {kind} if manifest.result.get("entry") == folder else set()
    return Counter({folder: size for folder, size in sizes.items() if folder_of(folder) in kinds})


def _may_be_live(run: RunFolder) -> bool:
    is_live = run.is_live()
    is_recent = datetime.now(timezone.utc) - run.started < _LONGEST_RUN
    return is_recent and run.exists() if is_live is None else is_live


def _readable_header(run: RunFolder) -> Header | None:
    try:
        return run.header()
    except (DamagedRecord, NotFoundError):
        return None


def _entries(run: RunFolder) -> set[str]:
    entries: set[str] = set()
    for index in run.stored_cells():
        # A cell whose record is damaged can use none of its entries. One from a later release can.
        with contextlib.suppress(DamagedRecord):
            entries.update(stored.entry for stored in entries_in(run.progress(index)))
    return entries


def _with_its_blobs(store: Store, entry: str) -> set[str]:
    manifest = store.manifest(entry)
    return {entry, *map(folder_of, manifest.blobs_of() if manifest else ())}


def _latest_of_each_sweep(headers: dict[RunFolder, Header]) -> set[RunFolder]:
    """What `rerun` continues, and the finished runs that the next night is compared with."""
    finished = {run: header for run, header in headers.items() if run.is_finished()}
    whole = {
        run: header
        for run, header in finished.items()
        if not (header.request.models or header.request.targets)
    }
    by_night = dict(sorted(whole.items(), key=lambda it: it[1].first_run or it[0].id))
    by_name = (
        {(header.sweep.name, header.is_fix): run for run, header in runs.items()}
        for runs in (headers, finished, whole, by_night)
    )
    return {run for latest in by_name for run in latest.values()}


def _baselines_of_its_gate(run: RunFolder) -> set[RunFolder]:
    """A cell that fails the gate is still compared with the last run in which it did not."""
    with contextlib.suppress(DamagedRecord):
        if run.header().sweep.fail_on and (report := run.report()).gate_failures:
            stopped = [it for it in report.changes if it.name in report.gate_failures]
            names = {it.baseline_run for it in stopped} | {
                it.baseline_run for it in report.unjudged
            }
            return {RunFolder(run.store, name) for name in names if name}
    return set()


def _pinned_in_file(store: Store, header: Header) -> RunFolder | None:
    """A pin that the user has written since the sweep last ran."""
    try:
        return _find(store, header.request.load().baseline)
    except ConfigError:
        return None


def _find(store: Store, name: str | None) -> RunFolder | None:
    try:
        return RunFolder.find(store, name) if name else None
    except NotFoundError:
        return None
