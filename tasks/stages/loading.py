"""In a worker, turns what the store has of a cell into what the engine takes."""

from torch.export import ExportedProgram

from opgap.artifacts.files import ATEN_PROGRAM, USER_CODE
from opgap.artifacts.store.local import Stored
from opgap.tasks.backends.base import Backend, Purpose, load_backend
from opgap.tasks.engine.partitioning.plan import Plan
from opgap.tasks.engine.user_code import import_saved_code
from opgap.tasks.graphs.program import Program
from opgap.tasks.graphs.samples import ModelData
from opgap.tasks.graphs.saving import read_program
from opgap.tasks.stages.stored_cell import StoredCell


def model_of(stored: StoredCell) -> ModelData:
    return ModelData(stored.exported, stored.model_file)


def backend_of(stored: StoredCell, purpose: Purpose = "shipped") -> Backend:
    return load_backend(stored.cell.backend, purpose, stored.exported.is_symbolic)


def plan_of(stored: StoredCell) -> Plan:
    return Plan(stored.plan_rows(), stored.partitioned.decomposed)


def load_program(stored: StoredCell, entry: Stored) -> ExportedProgram:
    if code := stored.exported.user_code:
        import_saved_code(code, stored.model_file(USER_CODE))
    return read_program(stored.store.path(entry, ATEN_PROGRAM))


def program_to_lower(stored: StoredCell) -> Program:
    return Program(load_program(stored, stored.partitioned.program))
