"""Stores what a watched lowering begins with, leaving the user's own process as it was."""

import contextlib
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

from opgap.artifacts.files import WATCHED_PROGRAM
from opgap.artifacts.keys import content_key
from opgap.artifacts.store.results import Exported
from opgap.configs.precisions import INT8, Precision, precision_of
from opgap.tasks.compat.shortcuts.switch import running_users_code, shortcuts
from opgap.tasks.engine.capture.exports import Exports, snapshot
from opgap.tasks.engine.capture.journal import CELL, LOCK, Journal
from opgap.tasks.engine.capture.lowerings import Beginning, Lowerings
from opgap.tasks.engine.capture.originals import Originals
from opgap.tasks.engine.export import fingerprint
from opgap.tasks.engine.model.state import left_as_found
from opgap.tasks.graphs.forks import one_thread
from opgap.tasks.graphs.operators import call_nodes, is_quantization
from opgap.tasks.graphs.saving import save_methods
from opgap.tasks.stages.failure import StageFailed, as_stage_failure
from opgap.tasks.workers.starters import may_fork

if TYPE_CHECKING:
    from opgap.tasks.engine.export.exporting import Export

Beginnings = dict[str, Beginning]
_RESULT = "result.pickle"


@dataclass(frozen=True)
class Recording:
    exported: Exported
    precision: Precision
    graph: str | None
    """A digest of the lowered program, unless that is the model's own."""
    input_dtype: str | None = None


def script_watcher(journal: Journal, originals: Originals) -> Lowerings:
    def record(beginnings: Beginnings, folder: Path) -> Recording:
        # Only now, since the script's own process should import no more than it has to.
        from opgap.tasks.engine.inputs.sources.loading import with_tokenizer
        from opgap.tasks.engine.inputs.sources.prompted import with_prompts
        from opgap.tasks.engine.inputs.sources.pt2 import as_loaded
        from opgap.tasks.engine.model.loaded import LoadedApp, LoadedModel
        from opgap.tasks.stages.export.job import store_export

        stored = pickle.loads((journal.folder / CELL).read_bytes())
        methods: dict[str, LoadedModel] = {}
        for name, beginning in beginnings.items():
            root, noted = beginning.root, beginning.quantization
            root.follow_into_eval_mode(beginning.program or root.program)
            # Methods may begin with one export, and each gets tags and buffer names of its own.
            program = snapshot(root.program) if methods else root.program
            calibration = noted.calibration if noted else ()
            methods[name] = replace(as_loaded(program), eager=root.eager, calibration=calibration)
        lowered = [it.program for it in beginnings.values() if it.program]
        with shortcuts(), running_users_code(), contextlib.ExitStack() as undo:
            for held in filter(None, (it.root.held for it in reversed(beginnings.values()))):
                undo.enter_context(held.as_it_was())
            if (model := stored.cell.model).generate:
                app = with_prompts(methods, model, model.generate, beginning.constants)
            else:
                app = with_tokenizer(LoadedApp(methods), model)
            return record_lowered(*store_export(stored, app, (), lowered), beginnings, folder)

    return Lowerings(Exports(originals=originals), journal, partial(record_aside, record))


def record_lowered(
    exported: Exported, made: "Export", beginnings: Beginnings, folder: Path
) -> Recording:
    from opgap.tasks.engine.export.exporting import narrowest_dtype
    from opgap.tasks.engine.export.trace import simplify_interface
    from opgap.tasks.engine.model.writes import rename_buffers

    programs, roots = {}, [it.root for it in beginnings.values()]
    dtype = next(filter(None, (it.input_dtype for it in roots)), None)
    for name, beginning in beginnings.items():
        if beginning.program is None:
            return Recording(exported, INT8, None, dtype)
        programs[name] = simplify_interface(
            beginning.program, made.eager[name].signature, [], dtype
        )
        rename_buffers(programs[name], made.renamed[name])
    calls = (node for program in programs.values() for node in call_nodes(program.graph_module))
    marks = fingerprint.digests(programs)
    is_same = marks == (exported.fingerprint.graph, exported.fingerprint.weights)
    if not is_same:
        save_methods(programs, folder, WATCHED_PROGRAM)
    is_quantized = any(map(is_quantization, calls)) or any(it.has_replaced_layers for it in roots)
    precision = precision_of(narrowest_dtype(programs.values()), is_quantized)
    return Recording(exported, precision, None if is_same else content_key(marks), dtype)


def record_aside(
    record: Callable[[Beginnings, Path], Recording], beginnings: Beginnings, folder: Path
) -> None:
    """In a fork, while that process goes on. Without forks, at once and on copies."""
    with (folder / LOCK).open("w") as lock:
        # The fork holds it until it ends.
        fcntl.flock(lock, fcntl.LOCK_EX)
        sys.stdout.flush()
        if not may_fork():
            eager = [it.root.eager for it in beginnings.values() if it.root.eager is not None]
            with left_as_found(eager), one_thread():
                _record(record, {name: _copied(it) for name, it in beginnings.items()}, folder)
        elif not os.fork():
            try:
                with one_thread():
                    _record(record, beginnings, folder)
                    os._exit(0)
            finally:
                os._exit(1)


def _record(
    record: Callable[[Beginnings, Path], Recording], beginnings: Beginnings, folder: Path
) -> None:
    try:
        result: Recording | StageFailed = record(beginnings, folder)
    except Exception as error:
        traceback.print_exc()
        result = as_stage_failure(error)
    (folder / _RESULT).write_bytes(pickle.dumps(result))
    sys.stdout.flush()


def _copied(beginning: Beginning) -> Beginning:
    root = replace(beginning.root, program=snapshot(beginning.root.program))
    return replace(beginning, root=root, program=beginning.program and snapshot(beginning.program))


def recording_in(folder: Path) -> Recording | StageFailed:
    if not (folder / _RESULT).exists():
        return StageFailed("The process died that ran the float model. The log may say why.")
    result: Recording | StageFailed = pickle.loads((folder / _RESULT).read_bytes())
    return result
