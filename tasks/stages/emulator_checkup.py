"""The job behind `opgap setup arm`."""

import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from opgap.configs.cores import CORES
from opgap.configs.errors import OpgapError
from opgap.tasks.devices.emulator.device import Emulator
from opgap.tasks.devices.emulator.installation import Checked
from opgap.tasks.engine.execute.known_answers import first_mistake, write_questions
from opgap.tasks.workers.resources import usable_cores


def check_cores(qemu: Checked) -> Checked:
    def problem_of(cpu: str) -> str | None:
        try:
            return first_mistake(Emulator(cpu, unchecked=qemu), file, questions)
        except (OpgapError, RuntimeError) as error:
            return f"it could not run the known answers: {error}"

    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(usable_cores()) as threads:
        questions = write_questions(file := Path(folder, "known.pte"))
        problems = dict(zip(CORES, threads.map(problem_of, CORES), strict=True))
    return qemu.model_copy(update={"problems": problems})
