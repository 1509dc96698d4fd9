"""The handles stage's work."""

from opgap.artifacts.files import HANDLES, REFERENCE
from opgap.artifacts.store.results import Handled
from opgap.artifacts.tables.parquet import write_rows
from opgap.artifacts.tables.rows import HandleRow
from opgap.tasks.engine.handles.numbering import number_operators
from opgap.tasks.engine.handles.reference import output_keys, record_reference
from opgap.tasks.graphs.saving import save_program
from opgap.tasks.stages.loading import load_program, model_of
from opgap.tasks.stages.stored_cell import StoredCell


def resolve_handles(stored: StoredCell, entry: str) -> Handled:
    program, table = number_operators(load_program(stored, stored.exported))
    with stored.store.draft() as draft:
        write_rows(draft / HANDLES, HandleRow, table)
        record_reference(model_of(stored), program, draft / REFERENCE)
        save_program(program.exported, draft)
        operators = sum(row.is_compute for row in table)
        handled = Handled(entry=entry, operators=operators, outputs=output_keys(program))
        return stored.store.commit(draft, handled)
