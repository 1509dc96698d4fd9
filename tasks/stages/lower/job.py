"""The lower stage's work."""

from pathlib import Path

from opgap.artifacts.records import Binary, Tap
from opgap.artifacts.store.results import Built
from opgap.configs.targets import FORWARD
from opgap.tasks.engine.lower import building
from opgap.tasks.stages.loading import backend_of, methods_to_lower, model_of, only_method, plan_of
from opgap.tasks.stages.stored_cell import StoredCell


def build_shipped(stored: StoredCell, entry: str) -> Built:
    backend, methods = backend_of(stored), methods_to_lower(stored)
    with stored.store.draft() as draft:
        binary = building.build_shipped(backend, methods, stored.exported, plan_of(stored), draft)
        return stored.commit(draft, Built, entry, binary)


def build_recorded(stored: StoredCell, folder: Path) -> Binary:
    # Only now, since ExecuTorch's devtools take a second to import.
    from opgap.tasks.engine.execute.dumps import recording

    backend, program = backend_of(stored, "recorded"), only_method(stored)
    first = stored.exported.samples_at(stored.partitioned.fixed_size)[0]
    ((call, *_),) = model_of(stored).samples([first], backend.target.casts_to)
    written = stored.exported.interfaces[FORWARD].written_inputs
    return recording.build_recorded(
        backend, program, plan_of(stored), tuple(call.inputs), written, folder
    )


def list_taps(stored: StoredCell) -> list[Tap]:
    backend, methods = backend_of(stored), methods_to_lower(stored)
    return list(building.all_taps(backend, methods, stored.placements()).values())
