"""An Arm core under qemu, with a process that keeps the program loaded."""

import shlex
import signal
import subprocess
import sys
import tempfile
import weakref
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any

from opgap.artifacts.report.schema import RanOn
from opgap.artifacts.report.wording import listed
from opgap.configs.cores import CORES
from opgap.configs.errors import Unavailable
from opgap.tasks.devices import board_runner
from opgap.tasks.devices.base import NO_HINTS, Execution, Hints, Session
from opgap.tasks.devices.contents import methods_in
from opgap.tasks.devices.emulator import pipe
from opgap.tasks.devices.emulator.installation import SET_UP, Checked, Installation
from opgap.tasks.devices.kernels import library_of, stem_of
from opgap.tasks.devices.runner_logs import RunnerFailed

_DELEGATES = {"XnnpackBackend"}
_RUNNER = Path(board_runner.__file__)
# qemu says this when the program dies, and not when it dies itself.
_PROGRAMS_DEATH = "uncaught target signal"


class Emulator:
    ran_on: RanOn = "emulator"
    driver: str | None = None
    keeps_state = True

    def __init__(self, cpu: str, threads: int = 1, unchecked: Checked | None = None) -> None:
        """`unchecked` is a qemu that is about to be given the known answers."""
        self.title, self._threads = CORES[cpu].title, threads
        self._home = Installation.for_programs_of(metadata.version("executorch"))
        self._checked = unchecked or self._home.require(cpu)
        self.python = self._home.python(self._checked.qemu, cpu)

    def describe(self) -> str:
        return f"{self.title} under {self._checked.version}, ExecuTorch {self._home.release}"

    def open(self, program: Path, data: Path | None = None) -> Session:
        methods = methods_in(program).values()
        if others := {name for it in methods for name, _ in it.delegates} - _DELEGATES:
            raise Unavailable(
                f"An emulated core runs XNNPACK and the CPU kernels, and not {min(others)}. Check"
                " this program without a 'cpu'."
            )
        flags = self._libraries(name for it in methods for name in it.operators)
        flags += [f"--model_path={program}", f"--cpu_threads={self._threads}", "--serve"]
        flags += [f"--data_path={data}"] if data else []
        return _Session([*self.python, str(_RUNNER), *flags], self.title)

    def script_loader(self, operators: Iterable[str]) -> Callable[..., Any]:
        """A repro script's last step. It is for others to read, so it names no home folder."""
        python, flags = (
            shlex.join(it.replace(f"{Path.home()}/", "~/", 1) for it in words)
            for words in (self.python, self._libraries(operators))
        )
        return partial(pipe.load_on_arm, runner=_RUNNER, python=python, flags=flags)

    def _libraries(self, operators: Iterable[str]) -> list[str]:
        custom = sorted({it for it in operators if library_of(it) == "custom"})
        found = {it: self._home.libraries(stem_of(it)[0]) for it in custom}
        if lacking := [name for name, files in found.items() if files is None]:
            raise Unavailable(
                f"ExecuTorch's Arm build has no kernel for {listed(lacking)}. Give the target a"
                " 'device' whose runner has it."
            )
        files = dict.fromkeys(file for each in found.values() for file in each or ())
        return [word for file in files for word in ("--library", str(file))]


class _Session:
    def __init__(self, command: Sequence[str], title: str) -> None:
        self._title, self._log = title, tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        # None of this machine's variables, which qemu and Python would both read.
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self._log, env={}
        )
        weakref.finalize(self, _stop, self._process)
        self._has_started = False
        self._guarded(pipe.ask, None)
        self._has_started = True
        self.reset()

    def call(self, method: str, inputs: Sequence[Any], hints: Hints = NO_HINTS) -> Execution:
        return Execution(self._guarded(pipe.call, method, inputs), None)

    def reset(self) -> None:
        self._guarded(pipe.ask, "load")

    def _guarded(self, step: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return step(self._process, *arguments)
        except ChildProcessError as error:
            raise self._whose(str(error), self._passed_on()) from None
        finally:
            self._passed_on()

    def _passed_on(self) -> str:
        """The runtime's log, which says what a failure was."""
        self._log.seek(0)
        print(said := self._log.read().decode(errors="replace"), end="", file=sys.stderr)
        self._log.seek(0)
        self._log.truncate()
        return said

    def _whose(self, death: str, log: str) -> Exception:
        """Only a `RunnerFailed` starts a search for the operator."""
        last = "".join(log.strip().splitlines()[-1:])
        if self._process.returncode == -signal.SIGILL:
            return Unavailable(
                f"ExecuTorch's Arm build uses an instruction that the emulated {self._title} lacks."
                " That says nothing about the program. Choose a newer core."
            )
        if not (self._has_started and _PROGRAMS_DEATH in log):
            return Unavailable(
                f"The emulator itself failed. {death} {last} Check that there is memory to spare,"
                f" and run '{SET_UP}' again."
            )
        return RunnerFailed(f"{death} It ran on an emulated {self._title}.")


def _stop(process: subprocess.Popen[bytes]) -> None:
    process.kill()
    process.communicate()
