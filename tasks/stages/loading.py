"""In a worker, turns what the store has of a cell into what the engine takes."""

from functools import partial
from typing import Any

from torch.export import ExportedProgram

from opgap.artifacts.files import ATEN_PROGRAM, DEVICE, USER_CODE, WATCHED_PROGRAM, WATCHED_STEPS
from opgap.artifacts.store.local import Stored
from opgap.artifacts.store.results import Ran
from opgap.configs.dims import Size
from opgap.configs.errors import Unavailable
from opgap.configs.targets import FORWARD
from opgap.tasks.backends.base import Backend, Purpose, load_backend
from opgap.tasks.engine.capture.journal import RecordedSteps
from opgap.tasks.engine.capture.steps import lowering_of, read_steps
from opgap.tasks.engine.compare.judging import judge
from opgap.tasks.engine.compare.verdict import Judgement
from opgap.tasks.engine.model.custom_operators import load_libraries
from opgap.tasks.engine.model.user_code import import_saved_code
from opgap.tasks.engine.partition.plan import Plan
from opgap.tasks.engine.quantize.converting import Conversion, convert, needs_conversion
from opgap.tasks.engine.quantize.weight_file import read_weights
from opgap.tasks.graphs.program import Methods, Program, as_methods
from opgap.tasks.graphs.samples import ModelData
from opgap.tasks.graphs.saving import file_of, read_program
from opgap.tasks.stages.stored_cell import StoredCell


def model_of(stored: StoredCell) -> ModelData:
    entry = stored.exported.scoring
    scoring = partial(stored.store.path, entry) if entry else None
    is_contiguous = stored.cell.target.contiguous_inputs
    facts = stored.exported.with_contiguous_inputs() if is_contiguous else stored.exported
    handled = stored.progress.handles
    return ModelData(facts, stored.model_file, scoring, handled.layouts if handled else ())


def backend_of(stored: StoredCell, purpose: Purpose = "shipped", in_float: bool = False) -> Backend:
    """`in_float` leaves out a user's passes that make inputs and outputs integers."""
    backend = load_backend(stored.cell.backend, purpose, stored.exported.is_symbolic)
    if own := stored.lowering.recorded:
        # They fit only the whole model's own inputs and outputs.
        is_whole = purpose == "shipped" and bool(own.has_program or own.failure)
        lowering = lowering_of(recorded_steps_of(stored), is_whole and not in_float)
        backend.own_lowering = lowering.by_method.get(own.method or "", lowering)
    return backend


def recorded_steps_of(stored: StoredCell) -> RecordedSteps:
    assert stored.exported.own is not None
    return read_steps(stored.store.path(stored.exported.own, WATCHED_STEPS))


def load_operators(stored: StoredCell) -> None:
    """The custom ones, for PyTorch and for the runtime."""
    if code := stored.exported.user_code:
        import_saved_code(code, stored.model_file(USER_CODE))
    load_libraries(stored.exported.libraries)


def plan_of(stored: StoredCell) -> Plan:
    return Plan(stored.plan_rows(), stored.partitioned.decomposed)


def load_programs(
    stored: StoredCell, entry: Stored, name: str = ATEN_PROGRAM
) -> dict[str, ExportedProgram]:
    load_operators(stored)
    methods, path_of = enumerate(stored.exported.interfaces), partial(stored.store.path, entry)
    return {it: read_program(path_of, file_of(index, name)) for index, it in methods}


def reference_of(stored: StoredCell) -> Methods:
    return as_methods(load_programs(stored, stored.handled))


def converted(stored: StoredCell, backend: Backend, fixed_size: Size | None) -> Conversion:
    """The ATen program that the cell lowers."""
    target, handled, lowering = backend.target, stored.handled, stored.lowering
    cast = stored.exported.casts.get(target.casts_to or "")
    if lowering.graph and not lowering.quantizes:
        programs, cast = load_programs(stored, lowering.graph, WATCHED_PROGRAM), lowering.graph
    elif needs_conversion(target, lowering.quantizes, fixed_size):
        programs = load_programs(stored, cast or stored.exported)
    else:
        return Conversion(load_programs(stored, handled), is_new=False)
    model, numbering = model_of(stored), (stored.operators(), handled.outputs)
    options = *numbering, lowering.quantizes, fixed_size, bool(cast)
    weights = stored.weights_file if target.weights else None
    return convert(backend, programs, model, *options, weights)


def rescaled_outputs(stored: StoredCell) -> dict[int, Any]:
    """By handle, what the program's tensors have been divided by."""
    methods = read_weights(stored.weights_file).values() if stored.cell.target.weights else ()
    return {handle: it for changes in methods for handle, it in changes["outputs"].items()}


def methods_to_lower(stored: StoredCell) -> Methods:
    return as_methods(load_programs(stored, stored.partitioned.program))


def only_method(stored: StoredCell) -> Program:
    """To lower, for what reads a dump."""
    if [*stored.exported.interfaces] != [FORWARD]:
        raise Unavailable("A dump is only read of a program whose one method is forward.")
    return methods_to_lower(stored)[FORWARD]


def verdict_of(stored: StoredCell, ran: Ran) -> Judgement:
    return judge(model_of(stored), ran, stored.store.path(ran, DEVICE), stored.criteria)
