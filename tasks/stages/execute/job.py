"""The execute stage's work. `folder` is the job's own on a runner's device."""

import pkgutil
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from opgap.artifacts.files import DEVICE, DRIVES, DUMP_LAYOUT, PTD, PTE
from opgap.artifacts.keys import content_key, file_digest
from opgap.artifacts.migrations import unpickle
from opgap.artifacts.records import TensorCapture
from opgap.artifacts.store.results import Built, Captured, Ran
from opgap.configs.errors import Unavailable
from opgap.tasks.devices.base import Device
from opgap.tasks.devices.contents import methods_in
from opgap.tasks.devices.emulator.device import Emulator
from opgap.tasks.devices.host import Host
from opgap.tasks.devices.kernels import by_library
from opgap.tasks.devices.runner import Runner
from opgap.tasks.engine.capture.programs import device_for_finished
from opgap.tasks.engine.execute import replay, tapped
from opgap.tasks.engine.execute.fidelity import Fidelity
from opgap.tasks.engine.execute.free import run_free
from opgap.tasks.engine.execute.on_device import OnDevice
from opgap.tasks.stages.loading import backend_of, load_operators, model_of, only_method, verdict_of
from opgap.tasks.stages.stored_cell import StoredCell
from opgap.tasks.workers.resources import usable_cores

# Emulation is slow, and as many threads are what a phone gives an app.
_MOST_EMULATED_CORES = 4


def run_shipped(stored: StoredCell, folder: str | None, samples: Sequence[int]) -> Ran:
    assert stored.lowered.shipped is not None
    with _load(stored, folder, stored.lowered.shipped) as program, stored.store.draft() as draft:
        ran = replay.run_shipped(program, samples, draft / DEVICE)
        ran = ran.model_copy(update={"cpu": stored.cell.target.cpu})
        if stored.exported.drives:
            drives = unpickle(
                stored.store.path(stored.exported.drives, DRIVES).read_bytes(), "The stored drive"
            )
            free_runs = run_free(
                program, drives, {*(ran.samples or ())} - {*ran.cut_short}, stored.limit_db
            )
            ran = ran.model_copy(update={"free_runs": tuple(free_runs)})
        if stored.lowered.shipped.size_bytes:
            methods = methods_in(stored.store.path(stored.lowered.shipped, PTE)).values()
            is_in_wheel = not stored.cell.target.device and stored.lowered.shipped.runnable == PTE
            operators = [name for method in methods for name in method.operators]
            facts = {
                "kernels": by_library(operators) if is_in_wheel else None,
                "planned_bytes": sum(method.planned_bytes for method in methods),
            }
            ran = ran.model_copy(update=facts)
        entry = f"outputs/{content_key(file_digest(draft / DEVICE), ran.driver, ran.cpu)}"
        return stored.commit(draft, Ran, entry, ran)


def run_tapped(
    stored: StoredCell, folder: str | None, passes: Sequence[Built], shipped: Ran
) -> Captured:
    loaders = [partial(_load, stored, folder, built) for built in passes]
    with stored.store.draft() as draft, _fidelity(stored, shipped) as fidelity:
        found = tapped.run_tapped(loaders, verdict_of(stored, shipped), fidelity, draft / DEVICE)
        return _commit(stored, draft, passes, found)


def run_recorded(stored: StoredCell, built: Built, shipped: Ran) -> Captured:
    # Only now, since ExecuTorch's devtools take a second to import.
    from opgap.tasks.engine.execute.dumps import capture, dumping, layout

    # This loads the delegate's libraries.
    open_device(stored, None, built)
    path_of, verdict = partial(stored.store.path, built), verdict_of(stored, shipped)
    known = layout.DumpLayout.model_validate_json(path_of(DUMP_LAYOUT).read_bytes())
    tables = stored.plan_rows(), stored.operators()
    reader = capture.DumpCapture(only_method(stored), *tables, known, model_of(stored))
    with stored.store.draft() as draft, _fidelity(stored, shipped) as fidelity:
        found = dumping.run_recorded(
            stored.cell.target, built, path_of, reader, verdict, fidelity, draft
        )
        return _commit(stored, draft, [built], found)


def _commit(
    stored: StoredCell, draft: Path, programs: Sequence[Built], found: TensorCapture
) -> Captured:
    # Named by what it holds, so that a night with the same tensors stores nothing new.
    key = content_key([built.entry for built in programs], file_digest(draft / DEVICE))
    return stored.commit(draft, Captured, f"tensors/{key}", found)


def _fidelity(stored: StoredCell, shipped: Ran) -> Fidelity:
    return Fidelity(
        stored.cell.target.numerics, model_of(stored), stored.store.path(shipped, DEVICE)
    )


def _load(stored: StoredCell, folder: str | None, built: Built) -> OnDevice:
    return load_on(open_device(stored, folder, built), stored, built)


def load_on(device: Device, stored: StoredCell, built: Built) -> OnDevice:
    target = stored.cell.target
    file = stored.store.path(built, PTE if target.device or target.cpu else built.runnable)
    data = stored.store.path(built, PTD) if built.has_data else None
    whole = stored.store.path(built, PTE) if built.size_bytes else None
    return OnDevice(device, file, built, model_of(stored), target.casts_to, data, whole)


def open_device(stored: StoredCell, folder: str | None, built: Built) -> Device:
    if cpu := stored.cell.target.cpu:
        return Emulator(cpu, min(usable_cores(), _MOST_EMULATED_CORES))
    if stored.cell.target.device is None:
        backend = backend_of(stored)
        load_operators(stored)
        if (own := stored.exported.own) and own.entry == built.entry:
            return device_for_finished(backend, own.delegates, stored.store.path(built, PTE))
        return backend.device() if built.is_delegated else Host()
    if built.size_bytes is None:
        raise Unavailable("Without the vendor's SDK there is no .pte for the device to run.")
    assert folder is not None
    runner: type[Runner] = pkgutil.resolve_name(stored.cell.backend.runner_class)
    return runner(stored.cell.target.device, folder)
