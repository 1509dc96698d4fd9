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
from opgap.tasks.engine.custom_operators import custom_operators, defining_modules, loaded_libraries
from opgap.tasks.engine.exporting import Export, export_model
from opgap.tasks.engine.models.sources import load_model
from opgap.tasks.engine.tracing import fingerprint, provenance
from opgap.tasks.engine.tracing.loaded import LoadedModel
from opgap.tasks.engine.user_code import save_user_code
from opgap.tasks.graphs.saving import save_program
from opgap.tasks.graphs.shortcuts.switch import running_users_code
from opgap.tasks.stages.stored_cell import StoredCell
from opgap.tasks.stages.toolchain import library_versions, toolchain_digest


@running_users_code()
def export(stored: StoredCell, dtypes: Sequence[str]) -> Exported:
    with provenance.noting_where_modules_are_built():
        loaded = load_model(stored.cell.model)
    return store_export(stored, loaded, dtypes)[0]


def store_export(
    stored: StoredCell,
    loaded: LoadedModel,
    dtypes: Sequence[str] = (),
    lowered: ExportedProgram | None = None,
    is_live: bool = False,
) -> tuple[Exported, Export]:
    """`lowered` is what the user's own lowering made of it. A live model has no file to import."""
    store, model = stored.store, stored.cell.model
    with store.draft() as draft:
        made = export_model(loaded, model, draft)
        marks = Fingerprint(
            graph=fingerprint.graph_digest(made.program),
            weights=fingerprint.weights_digest(made.program),
            inputs=content_key([values_digest(draft / name) for name in (INPUTS, CALIBRATION)]),
            versions=library_versions(),
        )
        own = {
            name for it in filter(None, (made.program, lowered)) for name in custom_operators(it)
        }
        user_code = None
        if own:
            is_code = Source.parse(model.source).kind in (SourceKind.FILE, SourceKind.MODULE)
            user_code = save_user_code(
                model.source, str(model.import_path), draft, is_code and not is_live
            )
            user_code = user_code.model_copy(update={"defining_modules": defining_modules(own)})
        surroundings = fingerprint.sources_digest(made.program), toolchain_digest()
        eager = [*map(file_digest, filter(Path.exists, (draft / EAGER_OUTPUTS, draft / USER_CODE)))]
        entry = f"export/{content_key(marks.model_dump(), surroundings, eager)}"
        if known := store.find(entry, Exported):
            divergence = known.diverging_module
        else:
            divergence = made.diverging_module()
            save_program(made.program, draft)
        facts = made.data.facts.model_copy(update={"diverging_module": divergence})
        libraries = loaded_libraries() if own or model.is_script else ()
        exported = stored.commit(
            draft,
            Exported,
            entry,
            facts,
            fingerprint=marks,
            user_code=user_code,
            libraries=libraries,
        )

    casts = {}
    for dtype in () if isinstance(loaded.model, ExportedProgram) else dtypes:
        # A cast is in place, so only the last may have the model itself.
        module = made.module if dtype == dtypes[-1] and not is_live else copy.deepcopy(made.module)
        if program := made.cast(module, dtype):
            casts[dtype] = _store_cast(store, entry, program)
    return exported.model_copy(update={"casts": casts}), made


def _store_cast(store: Store, export_entry: str, program: ExportedProgram) -> Stored:
    digests = fingerprint.graph_digest(program), fingerprint.weights_digest(program)
    entry = f"half/{content_key(export_entry, *digests)}"
    if known := store.find(entry, Stored):
        return known
    with store.draft() as draft:
        save_program(program, draft)
        return store.commit(draft, Stored(entry=entry))
