"""The lower stage's work."""

from collections.abc import Sequence

from opgap.artifacts.files import PTE
from opgap.artifacts.records import Tap
from opgap.artifacts.store.results import Built
from opgap.tasks.engine.lowering import building
from opgap.tasks.engine.watching.programs import adopt
from opgap.tasks.stages.loading import backend_of, model_of, plan_of, program_to_lower
from opgap.tasks.stages.stored_cell import StoredCell


def build_shipped(stored: StoredCell, entry: str) -> Built:
    backend, program = backend_of(stored), program_to_lower(stored)
    with stored.store.draft() as draft:
        binary = building.build_shipped(backend, program, plan_of(stored), draft)
        return stored.commit(draft, Built, entry, binary)


def adopt_shipped(stored: StoredCell) -> Built:
    own, example = stored.exported.own, model_of(stored).first_inputs()
    assert own is not None
    content = stored.store.path(own, PTE).read_bytes()
    binary = adopt(content, own.method, program_to_lower(stored), example)
    return Built(entry=own.entry, **dict(binary) | {"has_data": own.has_data})


def build_tapped(
    stored: StoredCell, entry: str, only: Sequence[str] | None, budget: int, number: int
) -> Built:
    backend, program, wanted = (
        backend_of(stored, "tapped"),
        program_to_lower(stored),
        {*(only or ())},
    )
    taps = building.all_taps(backend, program, stored.placements())
    taps = {node: tap for node, tap in taps.items() if only is None or tap.node_id in wanted}
    with stored.store.draft() as draft:
        binary = building.build_tapped(
            backend, program, plan_of(stored), taps, draft, budget, number
        )
        return stored.commit(draft, Built, entry, binary)


def build_recorded(stored: StoredCell, entry: str) -> Built:
    # Only now, since ExecuTorch's devtools take a second to import.
    from opgap.tasks.engine.dumps import recording

    backend, program = backend_of(stored, "recorded"), program_to_lower(stored)
    first = stored.exported.samples_at(stored.partitioned.fixed_size)[0]
    inputs = model_of(stored).first_inputs(first, backend.target.casts_to)
    with stored.store.draft() as draft:
        binary = recording.build_recorded(backend, program, plan_of(stored), inputs, draft)
        return stored.commit(draft, Built, entry, binary)


def list_taps(stored: StoredCell) -> list[Tap]:
    backend, program = backend_of(stored), program_to_lower(stored)
    return list(building.all_taps(backend, program, stored.placements()).values())
