"""Stores what a watched lowering begins with, in a fork, while the user's process goes on."""

import fcntl
import os
import pickle
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from opgap.artifacts.files import WATCHED_PROGRAM
from opgap.artifacts.keys import content_key
from opgap.artifacts.store.results import Exported
from opgap.configs.precisions import INT8, Precision, precision_of
from opgap.tasks.engine.tracing import fingerprint
from opgap.tasks.engine.watching.exports import Exports
from opgap.tasks.engine.watching.journal import Journal
from opgap.tasks.engine.watching.lowerings import Beginning, Lowerings
from opgap.tasks.graphs.operators import call_nodes, is_quantization
from opgap.tasks.graphs.saving import save_program
from opgap.tasks.graphs.shortcuts.switch import running_users_code, shortcuts
from opgap.tasks.workers.failures import describe

if TYPE_CHECKING:
    from opgap.tasks.engine.exporting import Export

CELL = "cell.pickle"
_RESULT, _LOCK = "result.pickle", "lock"


@dataclass(frozen=True)
class Recording:
    exported: Exported
    precision: Precision
    graph: str | None
    """A digest of the lowered program, unless that is the model's own."""


def script_watcher(journal: Journal) -> Lowerings:
    def record(beginning: Beginning, folder: Path) -> Recording:
        # Only in the fork, since the script's own process should import no more than it has to.
        from opgap.tasks.engine.models.pt2 import as_loaded
        from opgap.tasks.stages.export.job import store_export

        root, noted = beginning.root, beginning.quantization
        root.follow_into_eval_mode(beginning.program or root.program)
        stored = pickle.loads((journal.folder / CELL).read_bytes())
        calibration = noted.calibration if noted else ()
        loaded = replace(as_loaded(root.program), eager=root.eager, calibration=calibration)
        with shortcuts(), running_users_code():
            return record_lowered(
                *store_export(stored, loaded, (), beginning.program), beginning, folder
            )

    return Lowerings(Exports(), journal, partial(in_a_fork, record))


def record_lowered(
    exported: Exported, made: "Export", beginning: Beginning, folder: Path
) -> Recording:
    from opgap.tasks.engine.exporting import narrowest_dtype
    from opgap.tasks.engine.tracing.trace import simplify_interface

    if beginning.program is None:
        return Recording(exported, INT8, None)
    program = simplify_interface(beginning.program, made.signature, [])
    is_quantized = any(map(is_quantization, call_nodes(program.graph_module)))
    marks = fingerprint.graph_digest(program), fingerprint.weights_digest(program)
    is_same = marks == (exported.fingerprint.graph, exported.fingerprint.weights)
    if not is_same:
        save_program(program, folder, WATCHED_PROGRAM)
    precision = precision_of(narrowest_dtype(program), is_quantized)
    return Recording(exported, precision, None if is_same else content_key(marks))


def in_a_fork(
    record: Callable[[Beginning, Path], Recording], beginning: Beginning, folder: Path
) -> None:
    with (folder / _LOCK).open("w") as lock:
        # The fork holds it until it ends.
        fcntl.flock(lock, fcntl.LOCK_EX)
        sys.stdout.flush()
        if os.fork():
            return
        try:
            # It would hang in the thread pool that its parent has used.
            torch.set_num_threads(1)
            result: Recording | str = record(beginning, folder)
        except BaseException as error:
            traceback.print_exc()
            result = describe(error)
        try:
            (folder / _RESULT).write_bytes(pickle.dumps(result))
            sys.stdout.flush()
        finally:
            os._exit(0)


def wait_for(folder: Path) -> Recording | str:
    """Or else why there is none."""
    with (folder / _LOCK).open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
    if not (folder / _RESULT).exists():
        return "The process died that ran the float model in PyTorch. The log may say why."
    result: Recording | str = pickle.loads((folder / _RESULT).read_bytes())
    return result
