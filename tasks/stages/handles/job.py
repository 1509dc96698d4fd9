"""The handles stage's work."""

from functools import partial

from opgap.artifacts.files import HANDLES, PARTS, REFERENCE
from opgap.artifacts.store.results import Handled
from opgap.artifacts.tables.parquet import write_rows
from opgap.artifacts.tables.rows import HandleRow
from opgap.tasks.engine.handles.layouts import record_layouts
from opgap.tasks.engine.handles.numbering import number_methods
from opgap.tasks.engine.handles.reference import output_keys, record_reference
from opgap.tasks.engine.model.failing import naming_the_line
from opgap.tasks.graphs import forks
from opgap.tasks.graphs.saving import save_methods
from opgap.tasks.stages.loading import load_programs, model_of
from opgap.tasks.stages.stored_cell import StoredCell


@naming_the_line()
def resolve_handles(stored: StoredCell, entry: str) -> Handled:
    methods, table = number_methods(load_programs(stored, stored.exported))
    with stored.store.draft() as draft:
        write_rows(draft / HANDLES, HandleRow, table)
        given = model_of(stored), methods, table, draft / REFERENCE
        recorded = forks.begin(partial(record_reference, *given), stored.processes)
        save_methods({name: program.exported for name, program in methods.items()}, draft)
        recorded()
        handled = Handled(
            entry=entry,
            operators=sum(row.is_compute for row in table),
            outputs=output_keys(methods, stored.exported),
            layouts=record_layouts(model_of(stored), methods, table, draft / PARTS),
        )
        return stored.store.commit(draft, handled)
