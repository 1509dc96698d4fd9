"""A shell and files on a device: this machine's own, over ssh, or over adb."""

import io
import re
import shlex
import shutil
import subprocess
import tarfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from opgap.configs.devices import ONLY_PHONE, RunnerDevice
from opgap.configs.errors import OpgapError, SettingError, Unavailable

ResultT = TypeVar("ResultT")
RETRY_DELAYS_SECONDS = (0.5, 2.0)
# A runner outlives a lost connection. Its process id only counts while it still works here.
STOP_RUNNER = 'p=$(cat pid 2>/dev/null) && [ "/proc/$p/cwd" -ef . ] && kill "$p" 2>/dev/null'
# The script's own status. ssh's is 255 for a lost connection too, and old adb has none.
_STATUS = re.compile(rb"\nopgap-status (\d+)\r?\n?\Z")
_SSH_DEFAULTS = ("BatchMode=yes", "ConnectTimeout=15", "ServerAliveInterval=10")


class DeviceError(SettingError):
    """The device answered, and could not do what was asked."""


class ConnectionLost(OpgapError, ConnectionError):
    """No complete answer came, so another try may help."""


@dataclass(frozen=True)
class CommandResult:
    status: int
    output: bytes
    errors: str

    @property
    def text(self) -> str:
        return f"{self.output.decode(errors='replace')}\n{self.errors}".strip()


def quote_path(path: str) -> str:
    """Quoted, except for a leading ~, which is the device's home."""
    return f'"$HOME"/{shlex.quote(path[2:])}' if path.startswith("~/") else shlex.quote(path)


def retrying(step: Callable[[], ResultT]) -> ResultT:
    for delay in RETRY_DELAYS_SECONDS:
        try:
            return step()
        except ConnectionLost as error:
            print(f"{error} Trying again.")
            time.sleep(delay)
    return step()


class Link:
    """The device's shell has only to be POSIX's, as BusyBox's and Android's are."""

    default_folder = '"${TMPDIR:-/tmp}"'

    def __init__(self, device: RunnerDevice) -> None:
        self.device = device

    def run(self, script: str, given: bytes = b"", seconds: float | None = None) -> CommandResult:
        wrapped = f'(\n{script}\n)\nprintf "\\nopgap-status %s\\n" $?'
        done = self._call(self._shell(wrapped), given, seconds)
        errors = done.stderr.decode(errors="replace").strip()
        if not (end := _STATUS.search(done.stdout)):
            raise self._lost(errors)
        return CommandResult(int(end[1]), done.stdout[: end.start()], errors)

    def require(self, script: str, what: str, given: bytes = b"") -> CommandResult:
        answer = self.run(script, given)
        if answer.status:
            raise DeviceError(
                f"Cannot {what} on {self.device.address}: {answer.errors or answer.text}"
            )
        return answer

    def push(self, files: Sequence[Path], folder: str) -> None:
        packed = io.BytesIO()
        with tarfile.open(fileobj=packed, mode="w", dereference=True) as archive:
            for file in files:
                archive.add(file, file.name)
        script = f"cd {shlex.quote(folder)} && tar -xmof -"
        self.require(script, "store the program and its inputs", packed.getvalue())

    def pull(self, folder: str, into: Path) -> None:
        """The plain files in the folder."""
        answer = self.require(f"cd {shlex.quote(folder)} && tar -cf - .", "read the outputs")
        with tarfile.open(fileobj=io.BytesIO(answer.output)) as archive:
            for member in archive:
                if member.isfile() and (content := archive.extractfile(member)):
                    (into / Path(member.name).name).write_bytes(content.read())

    def _shell(self, script: str) -> list[str]:
        return ["sh", "-c", script]

    def _call(
        self, command: list[str], given: bytes = b"", seconds: float | None = None
    ) -> subprocess.CompletedProcess[bytes]:
        if not shutil.which(command[0]):
            raise Unavailable(
                f"The device needs '{command[0]}' on this machine's PATH. Install it."
            )
        seconds = seconds or self.device.timeout_s
        try:
            return subprocess.run(command, input=given, capture_output=True, timeout=seconds)
        except subprocess.TimeoutExpired:
            raise self._lost(f"no answer in {seconds:g} s") from None

    def _lost(self, said: str) -> ConnectionLost:
        reason = said.splitlines()[-1].strip().rstrip(".") if said else "it closed with no message"
        return ConnectionLost(f"The connection to {self.device.address} failed: {reason}.")


class Ssh(Link):
    def _shell(self, script: str) -> list[str]:
        device = self.device
        return [
            "ssh",
            "-T",
            *(["-F", str(device.ssh_config)] if device.ssh_config else []),
            *(["-p", str(device.port)] if device.port else []),
            *(word for option in _SSH_DEFAULTS for word in ("-o", option)),
            "--",
            str(device.ssh),
            shlex.join(["sh", "-c", script]),
        ]


class Adb(Link):
    default_folder = "/data/local/tmp"

    def push(self, files: Sequence[Path], folder: str) -> None:
        self._copy("push", *map(str, files), f"{folder}/")

    def pull(self, folder: str, into: Path) -> None:
        self._copy("pull", f"{folder}/.", str(into))

    def _shell(self, script: str) -> list[str]:
        return [*self._adb(), "shell", script]

    def _copy(self, *words: str) -> None:
        done = self._call([*self._adb(), *words])
        if done.returncode:
            # Only a second call tells a lost phone from a full one.
            self.run("true")
            said = (done.stdout + done.stderr).decode(errors="replace").strip()
            raise DeviceError(f"adb {words[0]} failed on {self.device.address}: {said}")

    def _adb(self) -> list[str]:
        serial = str(self.device.adb)
        return ["adb"] if serial == ONLY_PHONE else ["adb", "-s", serial]


def open_link(device: RunnerDevice) -> Link:
    return (Ssh if device.ssh else Adb if device.adb else Link)(device)
