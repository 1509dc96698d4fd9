"""The two ways to give a job a fresh process in an environment: by fork, or from scratch."""

import contextlib
import os
import select
import signal
import socket
import subprocess
import sys
import tempfile
import threading

from opgap.configs.errors import ConfigError
from opgap.tasks.workers.messages import JOB, WARM_UP
from opgap.tasks.workers.toolchain import Toolchain

START_VARIABLE = "OPGAP_WORKERS"
INPUT_VARIABLE = "OPGAP_INPUT_DESCRIPTOR"


def may_fork() -> bool:
    """On macOS, a system library that the parent has used may crash the child."""
    way = os.environ.get(START_VARIABLE) or ("spawn" if sys.platform == "darwin" else "fork")
    if way not in ("fork", "spawn"):
        raise ConfigError(f"{START_VARIABLE} is '{way}'. Set it to fork or spawn.")
    return way == "fork"


class Spawner:
    """Each job pays for the imports."""

    def __init__(self, toolchain: Toolchain, variables: dict[str, str], *imports: str) -> None:
        self._toolchain, self._variables, self._imports = toolchain, variables, imports
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        # Standard input, for a user's script. At a terminal, nobody would see its questions.
        self._input = [] if os.isatty(0) else [os.dup(0)]

    @property
    def input_variable(self) -> dict[str, str]:
        return {INPUT_VARIABLE: str(self._input[0])} if self._input else {}

    @property
    def is_alive(self) -> bool:
        return True

    @property
    def has_crashed(self) -> bool:
        """By itself, so another would too."""
        return False

    def hand_over(self, channel: socket.socket, own_end: socket.socket) -> None:
        """Gives a job's channel to a new supervisor."""
        supervisor = self._start("supervisor", channel)
        threading.Thread(target=supervisor.wait, daemon=True).start()

    def warm_up(self) -> None:
        pass

    def output(self) -> str:
        return os.pread(self._log.fileno(), 1 << 20, 0).decode(errors="replace")

    def close(self) -> None:
        self._log.close()
        while self._input:
            os.close(self._input.pop())

    def _start(self, module: str, channel: socket.socket) -> "subprocess.Popen[bytes]":
        return subprocess.Popen(
            [*self._toolchain.command_for(f"opgap.tasks.workers.{module}"), *self._imports],
            stdin=channel.fileno(),
            pass_fds=self._input,
            stdout=self._log,
            stderr=subprocess.STDOUT,
            env=self._variables,
            start_new_session=True,
        )


class Forker(Spawner):
    """A server pays for the imports once, in the background."""

    def __init__(self, toolchain: Toolchain, variables: dict[str, str], *imports: str) -> None:
        super().__init__(toolchain, variables, *imports)
        self._is_warm, (self._control, theirs) = False, socket.socketpair()
        with theirs:
            self._server = self._start("fork_server", theirs)

    @property
    def is_alive(self) -> bool:
        return self._server.poll() is None

    @property
    def has_crashed(self) -> bool:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._server.wait(0.2)
        return self._server.returncode not in (None, -signal.SIGKILL, -signal.SIGTERM)

    def hand_over(self, channel: socket.socket, own_end: socket.socket) -> None:
        socket.send_fds(self._control, [JOB], [channel.fileno()])
        # Until the supervisor has the channel, the job is cancelled or the server dies.
        waiting = select.poll()
        for end in (own_end, self._control):
            waiting.register(end, select.POLLIN)
        if own_end.fileno() in dict(waiting.poll()):
            own_end.recv(len(JOB))

    def warm_up(self) -> None:
        if not self._is_warm:
            self._is_warm = True
            self._control.send(WARM_UP)

    def close(self) -> None:
        self._server.kill()
        self._server.wait()
        self._control.close()
        super().close()
