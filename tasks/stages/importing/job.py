"""An import's work."""

from opgap.artifacts.files import DEVICE, DUMP_LAYOUT, PLAN
from opgap.artifacts.keys import content_key, file_digest
from opgap.artifacts.store.local import Stored
from opgap.artifacts.store.results import Captured, Executed, Partitioned, Ran
from opgap.artifacts.tables.parquet import write_rows
from opgap.artifacts.tables.rows import PlanRow
from opgap.configs.foreign_targets import ImportedDump
from opgap.tasks.engine.execute.dumps.capture import DumpCapture
from opgap.tasks.engine.execute.dumps.etdump import DumpError
from opgap.tasks.engine.execute.dumps.importing import plan_from_record, read_imported, read_profile
from opgap.tasks.engine.execute.dumps.layout import DumpLayout
from opgap.tasks.stages.loading import model_of, only_method
from opgap.tasks.stages.stored_cell import StoredCell

_ONLY_QUANTIZED = (
    "The ETRecord holds only the quantized model, so what quantization cost is not seen."
)


def read_plan(stored: StoredCell, entry: str, target: ImportedDump) -> Partitioned:
    rows, layout = plan_from_record(target.etrecord, stored.operators())
    partitioned = Partitioned(
        entry=entry,
        program=Stored(entry=stored.handled.entry),
        partitions=sum(bool(call.backend) for call in layout.instructions.values()),
        is_rewritten=False,
        warnings=(_ONLY_QUANTIZED,) * stored.exported.is_quantized,
    )
    with stored.store.draft() as draft:
        write_rows(draft / PLAN, PlanRow, rows)
        (draft / DUMP_LAYOUT).write_text(layout.model_dump_json())
        return stored.store.commit(draft, partitioned)


def read_dump(stored: StoredCell, target: ImportedDump) -> Executed:
    store, tables = stored.store, (stored.plan_rows(), stored.operators())
    layout = DumpLayout.model_validate_json(
        store.path(stored.partitioned, DUMP_LAYOUT).read_bytes()
    )
    replay, times = read_profile(target, tables[0], layout)
    measured = {**dict(replay), "times": stored.commit_times(times)}
    if target.debug_buffer is None:
        if not times:
            raise DumpError(f"{target.etdump.name} has no times. Give its debug buffer too.")
        ran = Ran(entry=stored.partitioned.entry, **measured | {"samples": ()})
        return Executed(shipped=ran, tapped=None)
    capture = DumpCapture(only_method(stored), *tables, layout, model_of(stored))
    with store.draft() as draft:
        found = read_imported(target, capture, draft / DEVICE)
        entry = f"tensors/{content_key(stored.partitioned.entry, file_digest(draft / DEVICE))}"
        dumped = stored.commit(draft, Captured, entry, found)
    return Executed(shipped=Ran(entry=entry, **measured), tapped=None, dumped=dumped)
