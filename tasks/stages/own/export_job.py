"""The export stage's work for a user's own script, recipe or finished program."""

import itertools
import multiprocessing
import shutil
import signal
import struct
import sys
import tempfile
import traceback
import uuid
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from opgap.artifacts.files import INSTRUCTIONS, PTD, PTE, WATCHED_PROGRAM, WATCHED_STEPS
from opgap.artifacts.keys import content_key, file_digest
from opgap.artifacts.store.results import Exported, OwnLowering
from opgap.configs.errors import OpgapError, SettingError
from opgap.configs.foreign_targets import OwnTarget
from opgap.configs.precisions import FP32, lowest, precision_of
from opgap.configs.secrets import secrets_in, without_secrets
from opgap.configs.targets import FORWARD
from opgap.tasks.compat.shortcuts.switch import running_users_code
from opgap.tasks.devices.contents import read_contents
from opgap.tasks.engine.capture import programs
from opgap.tasks.engine.capture.exports import Exports
from opgap.tasks.engine.capture.journal import Journal, RecordedSteps
from opgap.tasks.engine.capture.lowerings import Lowerings
from opgap.tasks.engine.capture.recipes import lower_by_recipe
from opgap.tasks.engine.capture.steps import write_steps
from opgap.tasks.engine.capture.watch import watch
from opgap.tasks.engine.inputs.sources.loading import load_model
from opgap.tasks.engine.model import provenance
from opgap.tasks.engine.model.errors import ModelError
from opgap.tasks.engine.model.failing import naming_the_line
from opgap.tasks.graphs.samples import ModelData
from opgap.tasks.stages.export import job
from opgap.tasks.stages.failure import StageFailed
from opgap.tasks.stages.own import watched
from opgap.tasks.stages.own.recording import Recording, record_aside, record_lowered, recording_in
from opgap.tasks.stages.own.script_job import Ended
from opgap.tasks.stages.stored_cell import StoredCell
from opgap.tasks.workers.failures import describe
from opgap.tasks.workers.messages import Blame
from opgap.tasks.workers.starters import may_fork

# Each method's program, and its tensors.
_WATCHED_FILES = f"{Path(WATCHED_PROGRAM).stem}.*"
_NO_PROGRAM = (
    "ended without making a program. opgap looks for to_edge or to_edge_transform_and_lower and"
    " then to_executorch, in the same process. Check that its arguments make it export."
)


class LoweringFailed(ModelError):
    is_explained = False


def collect_script(stored: StoredCell, ended: Ended) -> list[Exported | StageFailed]:
    """A result for each program, and one more if the script then fails."""
    try:
        return _collect(stored, ended.journal, ended.status, "The script")
    except OpgapError:
        # The failure is given this job's log.
        sys.stdout.buffer.write(ended.output.read_bytes())
        raise


def collect_steps(stored: StoredCell, folder: Path, recorded: RecordedSteps) -> Exported:
    """Of a script that is still lowering, as if it had its program.

    Nothing else gets its entry, or those that follow from it. Without the program's bytes, nothing
    would show that the code behind the same steps has changed.
    """
    start = Journal(folder).folder_of("start", recorded.start)
    if isinstance(recording := recording_in(start), StageFailed):
        raise recording
    return _store_own(stored, recording, recorded, [start], None, salt=uuid.uuid4().hex)


@running_users_code()
def run_recipe(stored: StoredCell) -> Exported:
    with provenance.noting_where_modules_are_built(), naming_the_line():
        exported, made = job.store_export(stored, load_model(stored.cell.model))
    if [*made.programs] != [FORWARD]:
        raise SettingError(
            "A recipe is checked on forward alone. For other methods, use 'opgap check'."
        )
    data = ModelData(exported, partial(stored.store.path, exported))
    journal, target = Journal(Path(tempfile.mkdtemp()), describe), stored.cell.target
    assert isinstance(target, OwnTarget)

    def lower() -> None:
        record = partial(record_aside, partial(record_lowered, exported, made))
        watch(lambda: Lowerings(Exports(made.programs[FORWARD]), journal, record))
        with watched.noting_the_end(journal):
            lower_by_recipe(target, made, data)

    status = _status_of(lower)
    journal.wait_for_recordings()
    results = _collect(stored, journal.folder, status, "The recipe")
    return next(result for result in results if isinstance(result, Exported))


def _status_of(lower: Callable[[], None]) -> int:
    """In a fork if it can be, so that a backend's abort still leaves the steps to search with."""
    if may_fork():
        child = multiprocessing.get_context("fork").Process(target=lower)
        child.start()
        child.join()
        return child.exitcode or 0
    try:
        lower()
    except Exception:
        traceback.print_exc()
        return 1
    return 0


def take_program(stored: StoredCell) -> Exported:
    target, folder = stored.cell.target, Path(tempfile.mkdtemp())
    assert isinstance(target, OwnTarget)
    assert target.program is not None
    content = Path(shutil.copy(target.program, folder / PTE)).read_bytes()
    try:
        contents = read_contents(content)
    except (struct.error, LookupError, ValueError):
        raise SettingError(f"{target.program.name} is damaged. Export it again.") from None
    if data := target.data or _data_beside(target.program):
        shutil.copy(data, folder / PTD)
    exported = job.export(stored, ())
    checked = programs.methods_for(contents, [*exported.interfaces])
    others = [name for name, it in contents.items() if it.takes_inputs and name not in checked]
    note = f"Only the method {', '.join(checked)} was checked, and not {', '.join(others)}."
    first, *rest = (
        RecordedSteps(0, name, no_replay="it is a finished program") for name in checked
    )
    recorded = replace(first, others=tuple(rest), warnings=(note,) * bool(others))
    dtype = programs.cast_in(content, checked) if exported.dtype == FP32.dtype else None
    precision = precision_of(dtype) if dtype else exported.precision
    recording = Recording(exported, lowest([precision, exported.precision]), None, dtype)
    return _store_own(stored, recording, recorded, [folder], None)


def _data_beside(program: Path) -> Path | None:
    """ExecuTorch names the file after the weights' tag, and not after the program."""
    found = sorted(program.parent.glob("*.ptd"))
    if program.with_suffix(".ptd") in found:
        return program.with_suffix(".ptd")
    return found[0] if len(found) == 1 else None


def _collect(
    stored: StoredCell, folder: Path, status: int, who: str
) -> list[Exported | StageFailed]:
    journal = Journal.read(folder)
    ending = f"exited with status {status}."
    if status < 0:
        ending = f"was killed by {signal.Signals(-status).name}."
    ending = f"{who} {f'raised {journal.ending}' if journal.ending else ending}"
    hidden = partial(without_secrets, secrets=secrets_in(stored.cell.model.args))
    ending = hidden(ending)

    def result(
        recorded: RecordedSteps, program: list[Path], failure: str | None
    ) -> Exported | StageFailed:
        start = journal.folder_of("start", recorded.start)
        if isinstance(recording := recording_in(start), StageFailed):
            return StageFailed(hidden(recording.message), recording.log, recording.blame)
        return _store_own(stored, recording, recorded, [start, *program], failure)

    results = [
        result(recorded, [journal.folder_of("program", number)], None)
        for number, recorded in enumerate(journal.finished)
    ]
    if journal.pending and (status or not results):
        results.append(result(journal.pending, [], hidden(journal.failure or ending)))
    elif status and results:
        results.append(StageFailed(f"After it had made {len(results)} program(s): {ending}"))
    if journal.unfollowed:
        said = f"{who} made {journal.unfollowed} program(s) by steps that opgap could not follow."
        results.append(
            StageFailed(f"{said} Check them with 'opgap run --program'.", blame=Blame.OWN)
        )
    if not results:
        raise LoweringFailed(ending if status else f"{who} {_NO_PROGRAM}")
    failures = [it for it in results if isinstance(it, StageFailed)]
    if len(failures) == len(results):
        raise failures[0]
    return results


def _store_own(
    stored: StoredCell,
    recording: Recording,
    recorded: RecordedSteps,
    folders: Sequence[Path],
    failure: str | None,
    salt: str = "",
) -> Exported:
    with stored.store.draft() as draft:
        watched_files = (it for folder in folders for it in folder.glob(_WATCHED_FILES))
        graphs = {it.name for it in watched_files}
        for folder, name in itertools.product(folders, (PTE, PTD, INSTRUCTIONS, *graphs)):
            if (folder / name).exists():
                shutil.copy(folder / name, draft)
        write_steps(draft / WATCHED_STEPS, recorded)
        delegates, precision = [], recording.precision
        if (draft / PTE).exists():
            content = (draft / PTE).read_bytes()
            methods = [read_contents(content)[it.method] for it in recorded.methods]
            delegates = [name for method in methods for name, _ in method.delegates]
            if not precision.is_quantized:
                precision = lowest(
                    [precision, *(programs.precision_in(content, it) for it in methods)]
                )
        files = (file for file in sorted(draft.iterdir()) if file.name not in graphs)
        key = content_key(
            recording.exported.entry, recording.graph, [*map(file_digest, files)], failure, salt
        )
        classes = [name for it in recorded.methods for name in it.partitioner_classes]
        passes = dict.fromkeys(name for it in recorded.methods for name in it.loose_passes)
        own = OwnLowering(
            entry=f"own/{key}",
            backend=programs.backend_name(delegates, classes),
            precision=precision.name,
            input_dtype=recording.input_dtype,
            method=None if recorded.method in recording.exported.interfaces else recorded.method,
            delegates=tuple(delegates),
            has_program=failure is None,
            has_data=(draft / PTD).exists(),
            has_graph=recording.graph is not None,
            has_quantizer=all(it.quantizer for it in recorded.methods),
            loose_passes=" or ".join(passes),
            failure=failure,
            no_replay=recorded.no_replay,
            warnings=recorded.warnings,
        )
        return recording.exported.model_copy(update={"own": stored.store.commit(draft, own)})
