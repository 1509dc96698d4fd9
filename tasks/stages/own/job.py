"""Takes the user's own program in place of one that opgap would build."""

import filecmp

from opgap.artifacts.files import PLAN, PTD, PTE
from opgap.artifacts.store.local import Stored
from opgap.artifacts.store.results import Built, Partitioned
from opgap.artifacts.tables.parquet import write_rows
from opgap.artifacts.tables.rows import PlanRow
from opgap.tasks.engine.capture.programs import adopt
from opgap.tasks.stages.loading import methods_to_lower, model_of
from opgap.tasks.stages.stored_cell import StoredCell


def without_plan(stored: StoredCell, entry: str, why: str, note: str) -> Partitioned:
    assert stored.exported.own is not None
    with stored.store.draft() as draft:
        write_rows(draft / PLAN, PlanRow, [])
        partitioned = Partitioned(
            entry=entry,
            program=Stored(entry=stored.handled.entry),
            partitions=len(stored.exported.own.delegates),
            is_rewritten=False,
            warnings=(note,) * stored.exported.own.has_program,
            no_plan=why,
        )
        return stored.store.commit(draft, partitioned)


def adopt_shipped(stored: StoredCell) -> Built:
    own = stored.exported.own
    assert own is not None
    content = stored.store.path(own, PTE).read_bytes()
    methods, cast_to = methods_to_lower(stored), stored.cell.target.casts_to
    binary = adopt(content, own.method, methods, model_of(stored), cast_to)
    return Built(entry=own.entry, **dict(binary) | {"has_data": own.has_data})


def adopt_with_ir(stored: StoredCell, repeated: Built) -> Built:
    """A repeated lowering has the IR. It stands for the user's program only if it is the same."""
    own, path = adopt_shipped(stored), stored.store.path
    names = (PTE, *[PTD] * own.has_data)
    is_alike = repeated.size_bytes is not None and repeated.has_data == own.has_data
    if is_alike and all(filecmp.cmp(path(own, it), path(repeated, it), False) for it in names):
        return repeated
    return own
