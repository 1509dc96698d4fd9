"""Times the shipped program, and profiles it where it runs in this process."""

import json
import time
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import replace

from opgap.artifacts.files import INSTRUCTIONS, PTD, PTE
from opgap.artifacts.keys import content_key, file_digest
from opgap.artifacts.report.costs import adds_up, total_ms
from opgap.artifacts.store.results import Built, Timed
from opgap.artifacts.tables.rows import TimeRow
from opgap.tasks.devices.host import Host
from opgap.tasks.engine.execute.timing.attribution import MethodMap, attribute
from opgap.tasks.engine.execute.timing.events import read_times
from opgap.tasks.engine.execute.timing.latency import Timings, latency_of, summarize, time_calls
from opgap.tasks.stages.execute.job import load_on, open_device
from opgap.tasks.stages.loading import model_of
from opgap.tasks.stages.stored_cell import StoredCell

_RUNNER_MS, _MOST_EXECUTIONS = 1000, 30
_MOST_MS_PER_EVENT = 0.003
_MOST_TRIES, _SECONDS_FOR_TRIES = 4, 4.0


def time_shipped(
    stored: StoredCell, entry: str, run: str, folder: str | None, cores: int
) -> Timed | None:
    built, ran = stored.lowered.shipped, stored.executed.shipped
    assert built is not None
    device, number = open_device(stored, folder, built), ran.samples_of(stored.exported)[0]
    (sample,) = model_of(stored).samples([number], stored.cell.target.casts_to)
    sample = sample[: ran.cut_short.get(number)]
    if isinstance(device, Host):
        device.threads = cores
    executions = min(max(int(_RUNNER_MS / (ran.rough_ms or 1)), 2), _MOST_EXECUTIONS)
    executions, start = 1 if built.is_stateful else executions, time.monotonic()
    with load_on(device, stored, built) as program, ExitStack() as stack:
        profiled = None
        if isinstance(device, Host):
            with suppress(RuntimeError):
                profiled = stack.enter_context(
                    load_on(replace(device, profiles=True), stored, built)
                )
        for _ in range(_MOST_TRIES):
            found = time_calls(program, profiled, number, sample, executions)
            if not found.times:
                return None
            latency, rows = (
                sum(map(latency_of, found.times.values())),
                [*_rows(stored, built, found)],
            )
            rows = _without_the_profilers_cost(rows, latency)
            if not rows or adds_up(total_ms(rows), latency):
                break
            print(f"Its parts took {total_ms(rows):.3g} ms, and the whole {latency:.3g} ms.")
            rows = []
            if time.monotonic() - start > _SECONDS_FOR_TRIES:
                break
    files = (stored.store.path(built, name) for name in (PTE, *[PTD] * built.has_data))
    latency, timing = summarize(
        found.times,
        threads=cores if isinstance(device, Host) else None,
        device=device.describe(),
        program=content_key([*map(file_digest, files)]),
    )
    table = stored.commit_times(rows)
    with stored.store.draft() as draft:
        timed = Timed(entry=entry, run=run, latency_ms=latency, timing=timing, times=table)
        return stored.store.commit(draft, timed)


def _without_the_profilers_cost(rows: list[TimeRow], latency_ms: float) -> list[TimeRow]:
    """It can be most of a program with many tiny operators."""
    total = total_ms(rows)
    if not latency_ms < total <= latency_ms + len(rows) * _MOST_MS_PER_EVENT:
        return rows
    return [replace(it, ms=it.ms * latency_ms / total) for it in rows]


def _rows(stored: StoredCell, built: Built, found: Timings) -> Iterator[TimeRow]:
    maps = json.loads(stored.store.read_file(built, INSTRUCTIONS) or "{}")
    own, plan, partitions = stored.exported.own, stored.plan_rows(), 0
    delegates = own.delegates if own and own.delegates else [stored.cell.backend.delegate_id]
    for method in found.profiles:
        handles = maps.get(built.method or method, {})
        known = MethodMap(
            method,
            [row for row in plan if row.method == method],
            {int(instruction): it for instruction, it in handles.items()},
            delegates,
        )
        executions = [it for dump in found.typical_dumps(method) for it in read_times(dump)]
        rows = [*attribute(known, executions, partitions)]
        partitions += sum(row.kind == "partition" for row in rows)
        yield from rows
