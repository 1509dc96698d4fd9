"""The export stage's work."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path

from torch.export import ExportedProgram

from opgap.artifacts.files import CALIBRATION, DRIVES, EAGER_OUTPUTS, INPUTS, STATE, USER_CODE
from opgap.artifacts.keys import content_key, file_digest
from opgap.artifacts.report.schema import Fingerprint
from opgap.artifacts.report.wording import listed
from opgap.artifacts.store.local import Store, Stored
from opgap.artifacts.store.results import Exported
from opgap.artifacts.tables.tensors import values_digest
from opgap.configs.sources import Source, SourceKind
from opgap.tasks.compat.shortcuts.switch import running_users_code
from opgap.tasks.engine.compare.metrics.checking import check_metrics, float_accuracy
from opgap.tasks.engine.compare.metrics.labels import numbered_folders, store_labels
from opgap.tasks.engine.export import fingerprint
from opgap.tasks.engine.export.checking import check_against_eager
from opgap.tasks.engine.export.exporting import Export, export_model
from opgap.tasks.engine.inputs.sources.loading import load_model
from opgap.tasks.engine.model import provenance
from opgap.tasks.engine.model.custom_operators import (
    custom_operators,
    loaded_libraries,
)
from opgap.tasks.engine.model.driving import Drives
from opgap.tasks.engine.model.failing import naming_the_line
from opgap.tasks.engine.model.loaded import LoadedApp
from opgap.tasks.engine.model.user_code import pickle_with_code, save_user_code
from opgap.tasks.graphs import forks
from opgap.tasks.graphs.samples import ModelData
from opgap.tasks.graphs.saving import save_methods
from opgap.tasks.stages.stored_cell import StoredCell
from opgap.tasks.stages.versions import library_versions, toolchain_digest
from opgap.tasks.workers.toolchain import Toolchain


@running_users_code()
@naming_the_line()
def export(stored: StoredCell, dtypes: Sequence[str], needs_fixed_shapes: bool = False) -> Exported:
    model = stored.cell.model
    if needs_fixed_shapes and model.generate and not model.generate.prefill:
        generate = model.generate.model_copy(update={"prefill": "by_token"})
        model = model.model_copy(update={"generate": generate})
    with provenance.noting_where_modules_are_built():
        app = load_model(model)
    return store_export(stored, app, dtypes)[0]


def store_export(
    stored: StoredCell,
    app: LoadedApp,
    dtypes: Sequence[str] = (),
    lowered: Iterable[ExportedProgram] = (),
    is_live: bool = False,
) -> tuple[Exported, Export]:
    """`lowered` is what the user's own lowering made of it. A live model has no file to import."""
    store, model = stored.store, stored.cell.model
    with store.draft() as draft:
        made = export_model(app, model, draft)
        graph, weights = fingerprint.digests(made.programs)
        marks = Fingerprint(
            graph=graph,
            weights=weights,
            inputs=values_digest(draft / INPUTS, draft / CALIBRATION),
            versions=library_versions(),
        )
        own = {name for it in (*made.programs.values(), *lowered) for name in custom_operators(it)}
        user_code = None
        if own:
            is_code = Source.parse(model.source).kind in (SourceKind.FILE, SourceKind.MODULE)
            user_code = save_user_code(
                model.source, str(model.import_path), draft, is_code and not is_live, own
            )
        facts = made.data.facts
        sources = [*map(fingerprint.sources_digest, made.programs.values())]
        surroundings = sources, toolchain_digest(Toolchain.own()), facts.model_dump(mode="json")
        eager = [*map(file_digest, filter(Path.exists, (draft / EAGER_OUTPUTS, draft / USER_CODE)))]
        entry = f"export/{content_key(marks.model_dump(), surroundings, eager)}"
        if known := store.find(entry, Exported):
            module, call = known.diverging_module, known.diverging_call
        else:
            given = made.eager, made.programs, made.data, draft / STATE
            processes = 1 if own else stored.processes
            checked = forks.begin(partial(check_against_eager, *given), processes)
            save_methods(made.programs, draft)
            module, call = checked()
        exported = stored.commit(
            draft,
            Exported,
            entry,
            facts.model_copy(update={"diverging_module": module, "diverging_call": call}),
            fingerprint=marks,
            user_code=user_code,
            libraries=loaded_libraries() if own or model.is_script else (),
        )
    drives, casts = made.drives and _store_drives(store, made.drives), {}
    exported = _with_scoring(stored, app, made, exported) if model.metrics else exported
    is_exported = any(isinstance(it.model, ExportedProgram) for it in app.methods.values())
    for dtype in () if is_exported else dtypes:
        # A cast is in place, so only the last may have the model itself.
        if programs := made.cast(dtype, in_place=dtype == dtypes[-1] and not is_live):
            casts[dtype] = _store_cast(store, entry, programs)
    return exported.model_copy(update={"casts": casts, "drives": drives}), made


def _with_scoring(stored: StoredCell, app: LoadedApp, made: Export, exported: Exported) -> Exported:
    """Apart from the export too. What would fail on every target fails here, on the float model."""
    model, warnings = stored.cell.model, [*exported.warnings]
    with stored.store.draft() as draft:
        data = ModelData(exported, partial(stored.store.path, exported), draft.joinpath)

        def accuracy(in_sorted_order: bool) -> float:
            store_labels(draft, model, app, made.items, in_sorted_order)
            return float_accuracy(data, next(iter(model.metrics.values())))

        is_sorted = False
        if folders := numbered_folders(model, app, made.items):
            is_sorted = accuracy(True) >= accuracy(False)
            order = folders if is_sorted else sorted(folders, key=int)
            how = "sorted as text, as ImageFolder does" if is_sorted else "taken as class numbers"
            warnings.append(
                f"The folders' names were {how}, which suits the float model better:"
                f" {listed(order, ', ')}. To fix the order, list them in 'classes'."
            )
        store_labels(draft, model, app, made.items, is_sorted)
        check_metrics(data, model.metrics)
        key = content_key(sorted(map(file_digest, draft.iterdir())))
        scoring = stored.store.commit(draft, Stored(entry=f"scoring/{key}"))
    return exported.model_copy(update={"scoring": scoring, "warnings": tuple(warnings)})


def _store_drives(store: Store, drives: Drives) -> Stored:
    """Apart from the export, which an edit of the loop alone need not change."""
    with store.draft() as draft:
        (draft / DRIVES).write_bytes(pickle_with_code(drives))
        return store.commit(draft, Stored(entry=f"drives/{file_digest(draft / DRIVES)}"))


def _store_cast(store: Store, export_entry: str, programs: Mapping[str, ExportedProgram]) -> Stored:
    entry = f"half/{content_key(export_entry, *fingerprint.digests(programs))}"
    if known := store.find(entry, Stored):
        return known
    with store.draft() as draft:
        save_methods(programs, draft)
        return store.commit(draft, Stored(entry=entry))
