"""Runs a user's script in a process of its own, as their shell would. It needs no torch."""

import os
import pickle
import resource
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from opgap.artifacts.files import PROGRESS_VARIABLE
from opgap.configs.models import ModelConfig
from opgap.configs.secrets import secrets_in, without_secrets
from opgap.configs.sources import Source, find_command
from opgap.tasks.engine.capture.journal import CELL, Journal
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


def run_script(stored: StoredCell, environment: dict[str, str]) -> None:
    """It pauses with how the script `Ended`, so that its files stay until they are read."""
    model, folder = stored.cell.model, Path(tempfile.mkdtemp())
    (folder / CELL).write_bytes(pickle.dumps(stored))
    status = _run_watched(model, folder, environment)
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


def _run_watched(model: ModelConfig, folder: Path, environment: dict[str, str]) -> int:
    environment = environment | {PROGRESS_VARIABLE: os.environ.get(PROGRESS_VARIABLE, "")}
    python, *watcher = boot.command_for(watched.__name__)
    # Or a crash would lose what it printed last.
    return _run([python, "-u", *watcher, str(folder)], model, environment)


def _works_alone(model: ModelConfig, environment: dict[str, str]) -> bool:
    print("The script has failed in a call that opgap watches, so it now runs without opgap.")
    return _run([sys.executable, "-u"], model, environment) == 0


def _run(python: Sequence[str], model: ModelConfig, environment: dict[str, str]) -> int:
    source = Source.parse(model.source)
    file = find_command(source.command, sys.executable) if source.command else source.location
    command = [*python, *(["-m", source.module] if source.module else [file]), *model.arguments()]
    given = int(os.environ[INPUT_VARIABLE]) if INPUT_VARIABLE in os.environ else None
    interrupts: list[int] = []
    # The script gets the signal too, and this process has to wait for it.
    before = signal.signal(signal.SIGINT, lambda number, _: interrupts.append(number))
    with worker.asking_for_an_interrupt():
        done = subprocess.run(command, cwd=model.import_path, env=environment, stdin=given)
    signal.signal(signal.SIGINT, before)
    if interrupts:
        raise KeyboardInterrupt
    return done.returncode
