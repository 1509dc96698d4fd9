"""Runs a user's script in a process of its own, as their shell would."""

import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from opgap.artifacts.files import PROGRESS_VARIABLE
from opgap.configs.models import ModelConfig
from opgap.configs.sources import Source, find_command
from opgap.tasks.stages.own import watched
from opgap.tasks.workers import boot, worker
from opgap.tasks.workers.starters import INPUT_VARIABLE


def run_watched(model: ModelConfig, folder: Path, environment: dict[str, str]) -> int:
    environment = environment | {PROGRESS_VARIABLE: os.environ.get(PROGRESS_VARIABLE, "")}
    python, *watcher = boot.command_for(watched.__name__)
    # Or a crash would lose what it printed last.
    return _run([python, "-u", *watcher, str(folder)], model, environment)


def works_alone(model: ModelConfig, environment: dict[str, str]) -> bool:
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
