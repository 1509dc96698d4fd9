"""A device for QNN programs: Qualcomm's libraries, and the flags of its qnn_executor_runner."""

import os
import re
import shlex
from pathlib import Path, PurePosixPath

from opgap.configs.devices import RunnerDevice
from opgap.configs.errors import Unavailable
from opgap.tasks.backends.qnn.sdk import LIBRARY_FOLDER
from opgap.tasks.backends.qnn.target import QnnTarget
from opgap.tasks.devices.base import Execution, Hints, Refused, Session
from opgap.tasks.devices.board_runner import Table
from opgap.tasks.devices.contents import read_contents
from opgap.tasks.devices.links import CommandResult, quote_path
from opgap.tasks.devices.runner import Runner, RunnerSession
from opgap.tasks.graphs.samples import Call

OWN_RUNNER = "qnn_executor_runner"
_SKELS = "ADSP_LIBRARY_PATH"
# Slots of Qualcomm's qc_compiler_spec.fbs.
_SPEC, _SOC, _BACKEND, _HTP_INFO, _LPAI_INFO = "qnn_compile_spec", 0, 1, 1, 2
_GPU, _HTP, _LPAI = 1, 2, 4
_LATENCY = re.compile(r"(?<!Total )\b\d+ inference took ([\d.]+) ms")
_TOO_OLD = re.compile(r"newer context binary on old SDK|version [\d.]+ is not supported")
_NO_LIBRARY = re.compile(r"Cannot Open QNN library \S+[^,\s]|Failed to load skel")


class QnnRunner(Runner):
    """It gets the libraries of the SDK that compiles, since older ones refuse the program."""

    def __init__(self, device: RunnerDevice, folder: str) -> None:
        super().__init__(device, folder)
        self._own = next((it for it in device.runner if Path(it).name == OWN_RUNNER), None)
        self._sdk = Path(root) if (root := os.environ.get("QNN_SDK_ROOT")) else None
        self._folders = [str(PurePosixPath(self._own).parent)] if self._own else []
        self._has_skel = False

    @property
    def keeps_state(self) -> bool:
        return bool(self._own) or super().keeps_state

    def exports(self) -> list[str]:
        folders = "".join(f"{quote_path(it)}:" for it in self._folders)
        return [
            *super().exports(),
            *[f'export LD_LIBRARY_PATH={folders}"$LD_LIBRARY_PATH"'] * bool(folders),
            *[f"export {_SKELS}={shlex.quote(self.folder)}"] * self._has_skel,
        ]

    def open(self, program: Path, data: Path | None = None) -> Session:
        if self._own and data:
            raise Unavailable(f"{OWN_RUNNER} cannot load external weights. Keep them in the .pte.")
        if not self.settings.is_remote:
            self._folders += [str(self._sdk / LIBRARY_FOLDER)] if self._sdk else []
        elif _SKELS not in self.settings.env and (libraries := self._libraries(program)):
            self.push(libraries)
            self._folders, self._has_skel = [self.folder, *self._folders], True
        self.push([*filter(None, (program, data))])
        return (_QualcommSession if self._own else RunnerSession)(self, program, data)

    def failure(self, answer: CommandResult) -> Exception:
        if _TOO_OLD.search(answer.text):
            return Unavailable(
                f"QNN on {self.settings.address} is older than the SDK that compiled the program."
                " Build the runner with that SDK, and let opgap push its libraries: set"
                f" QNN_SDK_ROOT, and take {_SKELS} out of the device's 'env'."
            )
        if said := _NO_LIBRARY.search(answer.text):
            return Unavailable(
                f"{said[0]} on {self.settings.address}. Check that the target's 'soc' is the"
                f" device's, and that any {_SKELS} in its 'env' has QNN's libraries."
            )
        return super().failure(answer)

    def _libraries(self, program: Path) -> list[Path]:
        """Empty if the SDK lacks some, and the runner is another one, which may have its own."""
        system = "aarch64-android" if self.settings.adb else "aarch64-*linux*"
        patterns = sorted({it for spec in _specs_in(program) for it in _needs(spec, system)})
        found = {it: sorted(self._sdk.glob(f"lib/{it}")) if self._sdk else [] for it in patterns}
        lacking = [pattern for pattern, files in found.items() if not files]
        if lacking and self._own:
            raise Unavailable(
                f"{OWN_RUNNER} needs lib/{lacking[0]} from the SDK. Set QNN_SDK_ROOT to a full QNN"
                f" SDK, or copy its libraries to the device, and name their folder as {_SKELS} and"
                " LD_LIBRARY_PATH in the device's 'env'."
            )
        return [] if lacking else [files[0] for files in found.values()]


class _QualcommSession(RunnerSession):
    """Each line of its input list is one call, on a method that stays loaded."""

    takes_shapes = False

    def run_process(self, call: Call, hints: Hints, scratch: Path) -> list[Execution]:
        # Its own --iteration would not set the inputs again, whose memory a call may reuse.
        before = [*hints.earlier, *[call] * (hints.executions - 1)]
        method, calls = call.method, [*before, call, *hints.later]
        if any(it.method != method for it in calls):
            raise Refused(f"{OWN_RUNNER} loads one method, so it cannot share state among several.")
        inputs, outputs = self.ports(method)
        if not inputs or None in (*inputs, *outputs):
            raise Refused(f"{OWN_RUNNER} only runs a method that takes and returns only tensors.")
        files = [self.write_inputs(it, scratch, f"input{turn}") for turn, it in enumerate(calls)]
        listing = scratch / "input_list.txt"
        listing.write_text("".join(f"{' '.join(it.name for it in line)}\n" for line in files))
        flags = [
            f"--method_index={[*read_contents(self.program.read_bytes())].index(method)}",
            f"--input_list_path={listing.name}",
            "--output_folder_path=out",
            "--iteration=1",
        ]
        answer = self.exchange([listing, *(it for line in files for it in line)], flags, scratch)
        seconds = [float(it) / 1000 for it in _LATENCY.findall(answer.text)]
        return [
            Execution(
                self.read(f"{scratch}/output_{turn}_{{}}.raw", outputs, [None] * len(outputs)),
                seconds[turn] if len(seconds) == len(calls) else None,
            )
            for turn in range(len(before), len(calls))
        ]


def _specs_in(program: Path) -> list[Table]:
    """A user's script chooses the SoC and the backend itself."""
    return [
        Table(specs[_SPEC], 0)
        for method in read_contents(program.read_bytes()).values()
        for name, specs in method.delegates
        if name == QnnTarget.delegate_id
    ]


def _needs(spec: Table, system: str) -> list[str]:
    """The SDK's libraries for one delegate, as patterns."""
    kind, soc = spec.table(_BACKEND).number(0, "i"), spec.table(_SOC)
    if kind == _GPU:
        names, skels = ["Gpu"], []
    elif kind == _HTP:
        version = soc.table(_HTP_INFO).number(0, "i")
        names = ["Htp", "HtpPrepare", f"HtpV{version}Stub"]
        skels = [f"hexagon-v{version}/unsigned/libQnnHtpV{version}Skel.so"]
    elif kind == _LPAI:
        # It runs only what the user has signed.
        version = soc.table(_LPAI_INFO).number(0, "i")
        names, skels = ["Lpai", "LpaiStub"], [f"lpai-v{version}/signed/libQnnLpaiSkel.so"]
    else:
        raise Unavailable(
            "The program is for another of QNN's backends than the HTP, the GPU and LPAI. Copy its"
            f" libraries to the device, and name their folder as {_SKELS} in the device's 'env'."
        )
    return [*(f"{system}/libQnn{it}.so" for it in (*names, "System")), *skels]
