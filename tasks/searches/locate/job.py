"""Stores a piece of a model as a model of its own, which the later stages can take as it is."""

import shutil

from opgap.artifacts.files import HANDLES, USER_CODE
from opgap.artifacts.records import PieceSpec
from opgap.artifacts.store.results import Handled
from opgap.artifacts.store.searches import CutOut
from opgap.artifacts.tables.parquet import write_rows
from opgap.artifacts.tables.rows import HandleRow
from opgap.tasks.engine.handles.reference import output_keys
from opgap.tasks.graphs.operators import is_quantization
from opgap.tasks.graphs.program import as_methods
from opgap.tasks.graphs.saving import save_methods
from opgap.tasks.graphs.tags import HANDLE, get_tag
from opgap.tasks.searches.pieces.cutting import is_unit, operator_kind
from opgap.tasks.searches.pieces.standalone import export_piece
from opgap.tasks.stages.loading import backend_of, converted, model_of, reference_of
from opgap.tasks.stages.stored_cell import StoredCell


def list_units(stored: StoredCell) -> dict[int, str]:
    """By handle, in order, what each has in common with the operators of its kind."""
    methods, writes = reference_of(stored).values(), stored.exported.state
    units = {
        get_tag(node, HANDLE): operator_kind(node)
        for program in methods
        for node in program.calls
        if is_unit(program, node)
    }
    units |= {row.debug_handle: row.op for row in stored.operators() if row.writes in writes}
    return dict(sorted(units.items()))


def cut_out(stored: StoredCell, entry: str, part: PieceSpec) -> CutOut:
    is_lowered = bool(stored.lowering.graph) and not stored.lowering.can_quantize
    is_lowered &= stored.cell.target.is_quantized or not stored.cell.target.casts_to
    # Where opgap cannot repeat what was done to the graph, the piece is cut from the result.
    whole = (
        as_methods(converted(stored, backend_of(stored), None).programs)
        if is_lowered
        else reference_of(stored)
    )
    with stored.store.draft() as draft:
        methods, table, facts = export_piece(
            whole, model_of(stored), stored.operators(), part, draft
        )
        save_methods({name: program.exported for name, program in methods.items()}, draft)
        write_rows(draft / HANDLES, HandleRow, table)
        if stored.exported.user_code:
            shutil.copy(stored.model_file(USER_CODE), draft)
        operators = sum(row.is_compute for row in table)
        first = next(it for it in stored.operators() if it.debug_handle in part.handles)
        is_quantized = any(is_quantization(node) for it in methods.values() for node in it.calls)
        facts |= stored.lowering.of_piece(first.method if len(methods) == 1 else None, is_quantized)
        facts |= {"entry": entry, "casts": {}, "scoring": None, "tap_samples": None}
        export = stored.exported.model_copy(update=facts)
        handles = Handled(entry=entry, operators=operators, outputs=output_keys(methods, export))
        return stored.store.commit(draft, CutOut(entry=entry, export=export, handles=handles))
