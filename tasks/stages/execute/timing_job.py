"""Times the shipped program, and profiles it where it runs in this process."""

import json
from collections.abc import Iterator, Mapping, Sequence

from opgap.artifacts.files import INSTRUCTIONS, PTD, PTE
from opgap.artifacts.keys import content_key, file_digest
from opgap.artifacts.store.results import Built, Timed
from opgap.artifacts.tables.rows import TimeRow
from opgap.tasks.devices.host import Host
from opgap.tasks.engine.execute.timing.attribution import MethodMap, attribute
from opgap.tasks.engine.execute.timing.events import read_times
from opgap.tasks.engine.execute.timing.latency import profile_calls, summarize, time_calls
from opgap.tasks.stages.execute.job import load_on, open_device
from opgap.tasks.stages.loading import model_of
from opgap.tasks.stages.stored_cell import StoredCell

_RUNNER_MS, _MOST_EXECUTIONS = 1000, 30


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
    with load_on(device, stored, built) as program:
        times = time_calls(program, number, sample, 1 if built.is_stateful else executions)
    if not times:
        return None
    files = (stored.store.path(built, name) for name in (PTE, *[PTD] * built.has_data))
    latency, timing = summarize(
        times,
        threads=cores if isinstance(device, Host) else None,
        device=device.describe(),
        program=content_key([*map(file_digest, files)]),
    )
    rows: list[TimeRow] = []
    if isinstance(device, Host):
        # Apart, since a profile costs time of its own.
        del program
        device.profiles = True
        try:
            with load_on(device, stored, built) as profiled:
                dumps = profile_calls(profiled, number, sample)
        except RuntimeError as error:
            print(f"The runtime could not profile it: {error}")
        else:
            rows += _rows(stored, built, dumps)
    table = stored.commit_times(rows)
    with stored.store.draft() as draft:
        timed = Timed(entry=entry, run=run, latency_ms=latency, timing=timing, times=table)
        return stored.store.commit(draft, timed)


def _rows(
    stored: StoredCell, built: Built, dumps: Mapping[str, Sequence[bytes]]
) -> Iterator[TimeRow]:
    maps = json.loads(stored.store.read_file(built, INSTRUCTIONS) or "{}")
    own, plan, partitions = stored.exported.own, stored.plan_rows(), 0
    delegates = own.delegates if own and own.delegates else [stored.cell.backend.delegate_id]
    for method, each in dumps.items():
        handles = maps.get(built.method or method, {})
        known = MethodMap(
            method,
            [row for row in plan if row.method == method],
            {int(instruction): it for instruction, it in handles.items()},
            delegates,
        )
        rows = [
            *attribute(
                known, [it for dump in filter(None, each) for it in read_times(dump)], partitions
            )
        ]
        partitions += sum(row.kind == "partition" for row in rows)
        yield from rows
