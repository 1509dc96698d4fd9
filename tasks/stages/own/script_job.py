"""Runs a user's script in a process of its own, as their shell would. It imports no torch."""

import contextlib
import os
import pickle
import pkgutil
import resource
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from opgap.artifacts.files import PROGRESS_VARIABLE
from opgap.configs.models import ModelConfig
from opgap.configs.secrets import secrets_in, without_secrets
from opgap.configs.sources import Source, find_command
from opgap.tasks.engine.capture.journal import CELL, JOURNAL, Journal
from opgap.tasks.stages.failure import StageFailed
from opgap.tasks.stages.own import watched
from opgap.tasks.stages.stored_cell import StoredCell
from opgap.tasks.workers import boot, worker
from opgap.tasks.workers.messages import Blame
from opgap.tasks.workers.resources import peak_bytes_in
from opgap.tasks.workers.starters import INPUT_VARIABLE


@dataclass(frozen=True)
class Ended:
    status: int
    journal: Path
    output: Path
    peak_bytes: int


def run_script(stored: StoredCell, environment: dict[str, str], shared: Sequence[str]) -> None:
    """It pauses with how the script `Ended`, so that its files stay until they are read.

    `shared` are the script's first imports, which this process may have done.
    """
    model, folder = stored.cell.model, Path(tempfile.gettempdir(), JOURNAL)
    folder.mkdir()
    (folder / CELL).write_bytes(pickle.dumps(stored))
    status = _run_watched(model, folder, environment, shared)
    journal = Journal.read(folder)
    # A failure in a lowering is repeated step by step later on.
    if journal.ends_in_a_watched_call and not journal.pending and _works_alone(model, environment):
        said = without_secrets(str(journal.ending), secrets_in(model.args))
        raise StageFailed(
            f"The script works under python, and opgap's watching has broken it: {said}\n"
            "Until that is mended, check the program that it wrote with 'opgap run --program'.",
            blame=Blame.OWN,
        )
    journal.wait_for_recordings()
    peak_bytes = peak_bytes_in(resource.getrusage(resource.RUSAGE_CHILDREN))
    worker.pause(Ended(status, folder, Path(tempfile.gettempdir(), worker.OUTPUT), peak_bytes))


def _run_watched(
    model: ModelConfig, folder: Path, environment: dict[str, str], shared: Sequence[str]
) -> int:
    environment = environment | {PROGRESS_VARIABLE: os.environ.get(PROGRESS_VARIABLE, "")}
    if shared and _has_begun_like(model, shared):
        return _run_forked(model, folder, environment)
    python, *watcher = boot.command_for(watched.__name__)
    # Or a crash would lose what it printed last.
    return _run([python, "-u", *watcher, str(folder)], model, environment)


def _has_begun_like(model: ModelConfig, shared: Sequence[str]) -> bool:
    """Not if a file beside the script would have taken the place of a module."""
    folder = Path(model.import_path, _command(model)[0]).resolve().parent
    beside = {it.name for it in pkgutil.iter_modules([folder])} - {"__main__"}
    # A namespace package, which takes in any folder of that name.
    is_shadowed = beside & sys.modules.keys() or (folder / "executorch").is_dir()
    return worker.is_bare() and all(it in sys.modules for it in shared) and not is_shadowed


def _works_alone(model: ModelConfig, environment: dict[str, str]) -> bool:
    print("The script has failed in a call that opgap watches, so it now runs without opgap.")
    return _run([sys.executable, "-u"], model, environment) == 0


def _run(python: Sequence[str], model: ModelConfig, environment: dict[str, str]) -> int:
    with _outlasting_an_interrupt():
        command = [*python, *_command(model)]
        done = subprocess.run(command, cwd=model.import_path, env=environment, stdin=_input())
    return done.returncode


def _run_forked(model: ModelConfig, folder: Path, environment: dict[str, str]) -> int:
    def run() -> None:
        signal.signal(signal.SIGINT, usual_handler)
        if (given := _input()) is not None:
            os.dup2(given, 0)
        worker.move_out(environment, model.import_path)
        watched.main(str(folder), *_command(model))

    with _outlasting_an_interrupt() as usual_handler:
        if not (child := os.fork()):
            watched.as_whole_process(run)
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def _command(model: ModelConfig) -> list[str]:
    source = Source.parse(model.source)
    file = find_command(source.command, sys.executable) if source.command else source.location
    return [*(["-m", source.module] if source.module else [str(file)]), *model.arguments()]


def _input() -> int | None:
    return int(os.environ[INPUT_VARIABLE]) if INPUT_VARIABLE in os.environ else None


@contextlib.contextmanager
def _outlasting_an_interrupt() -> Iterator[Any]:
    """The script gets the signal too, and this process has to wait for it."""
    interrupts: list[int] = []
    before = signal.signal(signal.SIGINT, lambda number, _: interrupts.append(number))
    with worker.asking_for_an_interrupt():
        yield before
    signal.signal(signal.SIGINT, before)
    if interrupts:
        raise KeyboardInterrupt
