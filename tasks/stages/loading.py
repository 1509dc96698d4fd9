"""In a worker, turns what the store has of a cell into what the engine takes."""

from torch.export import ExportedProgram

from opgap.artifacts.files import ATEN_PROGRAM, USER_CODE, WATCHED_PROGRAM, WATCHED_STEPS
from opgap.artifacts.store.local import Stored
from opgap.configs.dims import Size
from opgap.tasks.backends.base import Backend, Purpose, load_backend
from opgap.tasks.engine.custom_operators import load_libraries
from opgap.tasks.engine.partitioning.plan import Plan
from opgap.tasks.engine.precision.converting import Conversion, convert, needs_conversion
from opgap.tasks.engine.user_code import import_saved_code
from opgap.tasks.engine.watching.journal import Trail
from opgap.tasks.engine.watching.steps import lowering_of, read_trail
from opgap.tasks.graphs.program import Program
from opgap.tasks.graphs.samples import ModelData
from opgap.tasks.graphs.saving import read_program
from opgap.tasks.stages.stored_cell import StoredCell


def model_of(stored: StoredCell) -> ModelData:
    return ModelData(stored.exported, stored.model_file)


def backend_of(stored: StoredCell, purpose: Purpose = "shipped") -> Backend:
    backend = load_backend(stored.cell.backend, purpose, stored.exported.is_symbolic)
    if (own := stored.exported.own) and not own.no_replay:
        backend.own_lowering = lowering_of(trail_of(stored))
    return backend


def trail_of(stored: StoredCell) -> Trail:
    assert stored.exported.own is not None
    return read_trail(stored.store.path(stored.exported.own, WATCHED_STEPS))


def load_operators(stored: StoredCell) -> None:
    """The custom ones, for PyTorch and for the runtime."""
    if code := stored.exported.user_code:
        import_saved_code(code, stored.model_file(USER_CODE))
    load_libraries(stored.exported.libraries)


def plan_of(stored: StoredCell) -> Plan:
    return Plan(stored.plan_rows(), stored.partitioned.decomposed)


def load_program(stored: StoredCell, entry: Stored, name: str = ATEN_PROGRAM) -> ExportedProgram:
    load_operators(stored)
    return read_program(stored.store.path(entry, name))


def converted(stored: StoredCell, backend: Backend, fixed_size: Size | None) -> Conversion:
    """The ATen program that the cell lowers."""
    target, handled, own = backend.target, stored.handled, stored.exported.own
    cast = stored.exported.casts.get(target.casts_to or "")
    if own and stored.lowers_own_graph and not stored.quantizes:
        program = load_program(stored, own, WATCHED_PROGRAM)
    elif needs_conversion(target, stored.quantizes, fixed_size):
        program = load_program(stored, cast or stored.exported)
    else:
        return Conversion(load_program(stored, handled), is_new=False)
    model, numbering = model_of(stored), (stored.operators(), handled.outputs)
    return convert(backend, program, model, *numbering, stored.quantizes, fixed_size, bool(cast))


def program_to_lower(stored: StoredCell) -> Program:
    return Program(load_program(stored, stored.partitioned.program))
