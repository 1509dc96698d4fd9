"""The export stage's work."""

import copy
from collections.abc import Sequence
from pathlib import Path

from torch.export import ExportedProgram

from opgap.artifacts.files import CALIBRATION, EAGER_OUTPUTS, INPUTS, USER_CODE
from opgap.artifacts.keys import content_key, file_digest
from opgap.artifacts.report.schema import Fingerprint
from opgap.artifacts.store.local import Store, Stored
from opgap.artifacts.store.results import Exported
from opgap.artifacts.tables.tensors import values_digest
from opgap.configs.sources import Source, SourceKind
from opgap.tasks.engine.exporting import export_model
from opgap.tasks.engine.models.sources import load_model
from opgap.tasks.engine.tracing import fingerprint, provenance
from opgap.tasks.engine.user_code import save_user_code
from opgap.tasks.graphs.saving import save_program
from opgap.tasks.graphs.shortcuts.switch import running_users_code
from opgap.tasks.stages.stored_cell import StoredCell
from opgap.tasks.stages.toolchain import library_versions, toolchain_digest


@running_users_code()
def export(stored: StoredCell, dtypes: Sequence[str]) -> Exported:
    store, model = stored.store, stored.cell.model
    with provenance.noting_where_modules_are_built():
        loaded = load_model(model)
    with store.draft() as draft:
        made = export_model(loaded, model, draft)
        marks = Fingerprint(
            graph=fingerprint.graph_digest(made.program),
            weights=fingerprint.weights_digest(made.program),
            inputs=content_key([values_digest(draft / name) for name in (INPUTS, CALIBRATION)]),
            versions=library_versions(),
        )
        user_code = None
        is_code = Source.parse(model.source).kind in (SourceKind.FILE, SourceKind.MODULE)
        if is_code and made.has_own_operators:
            user_code = save_user_code(model.source, str(model.import_path), draft)
        surroundings = fingerprint.sources_digest(made.program), toolchain_digest()
        eager = [*map(file_digest, filter(Path.exists, (draft / EAGER_OUTPUTS, draft / USER_CODE)))]
        entry = f"export/{content_key(marks.model_dump(), surroundings, eager)}"
        if known := store.find(entry, Exported):
            divergence = known.diverging_module
        else:
            divergence = made.diverging_module()
            save_program(made.program, draft)
        facts = made.data.facts.model_copy(update={"diverging_module": divergence})
        exported = stored.commit(
            draft, Exported, entry, facts, fingerprint=marks, user_code=user_code
        )

    casts = {}
    for dtype in () if isinstance(loaded.model, ExportedProgram) else dtypes:
        # A cast is in place, so only the last may have the model itself.
        module = made.module if dtype == dtypes[-1] else copy.deepcopy(made.module)
        if program := made.cast(module, dtype):
            casts[dtype] = _store_cast(store, entry, program)
    return exported.model_copy(update={"casts": casts})


def _store_cast(store: Store, export_entry: str, program: ExportedProgram) -> Stored:
    digests = fingerprint.graph_digest(program), fingerprint.weights_digest(program)
    entry = f"half/{content_key(export_entry, *digests)}"
    if known := store.find(entry, Stored):
        return known
    with store.draft() as draft:
        save_program(program, draft)
        return store.commit(draft, Stored(entry=entry))
