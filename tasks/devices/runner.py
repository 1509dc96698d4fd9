"""A device that runs ExecuTorch's executor_runner, or a command with the same flags."""

import functools
import json
import math
import re
import shlex
import signal
import tempfile
import time
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from opgap.artifacts.report.schema import RanOn
from opgap.configs.devices import RunnerDevice
from opgap.configs.errors import OpgapError, Unavailable
from opgap.tasks.devices.base import NO_HINTS, Execution, Hints, Refused, Session
from opgap.tasks.devices.links import (
    STOP_RUNNER,
    Answer,
    DeviceError,
    open_link,
    quote_path,
    retrying,
)
from opgap.tasks.devices.ports import Port, encode_number, read_ports
from opgap.tasks.graphs.samples import Call

_GRACE_SECONDS = 15.0
_TIMED_OUT, _CANNOT_START, _KILLED = 124, (126, 127), 128
_ITERATION = re.compile(r"Iteration \d+ of \d+: ([\d.]+) ms")
_TOTAL = re.compile(r"executed successfully (\d+) time\(s\) in ([\d.]+) ms")
_RUNTIME_ERROR = re.compile(r"^(?:[EF] [\d:.]+ executorch:\S+|opgap-runner:) (.+)", re.MULTILINE)
_LOG_END_LINES = 6
_DESCRIBE = "getprop ro.product.model 2>/dev/null; uname -sm"
_ONLY_THE_BOUND = (
    "This runner lacks --input_shapes, so it takes only the upper bound. Use a newer"
    " executor_runner, or opgap-runner."
)


class RunnerFailed(OpgapError):
    """The runner refused the program, or died of it."""


class Runner:
    """One process for each call. With state, one for a sample's calls, if the runner can."""

    driver: str | None = None

    def __init__(self, device: RunnerDevice, folder: str) -> None:
        self.settings, self.folder, self.link = device, folder, open_link(device)
        self.name = " ".join(Path(word).name for word in device.runner)
        self.ran_on: RanOn = "device" if device.is_remote else "host"

    @functools.cached_property
    def keeps_state(self) -> bool:
        variables = _exports(self.settings)
        asking = f"{' '.join(map(quote_path, self.settings.runner))} --help 2>&1 </dev/null"
        script = "\n".join([f"cd {shlex.quote(self.folder)}", *variables, asking])
        return bool(re.search(r"--calls\b", retrying(lambda: self.link.run(script)).text))

    def describe(self) -> str:
        answer = retrying(lambda: self.link.run(_DESCRIBE))
        system = " ".join(answer.output.decode(errors="replace").split())
        return f"{self.name} on {self.settings.address} ({system})"

    def open(self, program: Path, data: Path | None = None) -> Session:
        retrying(functools.partial(self.link.push, [*filter(None, (program, data))], self.folder))
        return _RunnerSession(self, program, data)


class _RunnerSession:
    def __init__(self, runner: Runner, program: Path, data: Path | None) -> None:
        self._data_flag = [f"--data_path={data.name}"] if data else []
        self._device, self._folder, self._link = runner.settings, runner.folder, runner.link
        self._name, self._program, self._takes_shapes = runner.name, program, True
        self._ports = functools.cache(functools.partial(read_ports, program))
        self._made_ahead: deque[Execution] = deque()

    def call(self, method: str, inputs: Sequence[Any], hints: Hints = NO_HINTS) -> Execution:
        if self._made_ahead:
            return self._made_ahead.popleft()
        with tempfile.TemporaryDirectory() as name:
            call, scratch = Call(method, inputs), Path(name)
            if hints.earlier or hints.later:
                self._made_ahead += self._call_in_turn(hints.earlier, [call, *hints.later], scratch)
                return self._made_ahead.popleft()
            files, flags = self._prepare(call, scratch, "input")
            flags += [f"--num_executions={hints.executions}", "--output_file=out/output"]
            answer = retrying(functools.partial(self._exchange, files, flags, scratch))
            ports = self._ports(method)[1]
            shapes = [hints.shape_of(index - len(ports)) for index in range(len(ports))]
            outputs = self._read(scratch / "output", ports, shapes)
            return Execution(outputs, _seconds(answer.text))

    def reset(self) -> None:
        self._made_ahead.clear()

    def _call_in_turn(
        self, earlier: Sequence[Call], wanted: Sequence[Call], scratch: Path
    ) -> Iterator[Execution]:
        """A new process makes the earlier calls again, so a lost connection loses no state."""
        files, lines = [scratch / "calls.txt"], []
        for turn, call in enumerate([*earlier, *wanted], -len(earlier)):
            own, flags = self._prepare(call, scratch, f"input{turn}")
            files += own
            lines.append(shlex.join(flags + [f"--output_file=out/call{turn}"] * (turn >= 0)))
        files[0].write_text("\n".join(lines))
        retrying(functools.partial(self._exchange, files, ["--calls=calls.txt"], scratch))
        for turn, call in enumerate(wanted):
            facts = json.loads((scratch / f"call{turn}.json").read_text())
            ports = self._ports(call.method)[1]
            shapes = [facts["shapes"].get(str(index)) for index in range(len(ports))]
            outputs = self._read(scratch / f"call{turn}", ports, shapes)
            yield Execution(outputs, facts["milliseconds"] / 1000)

    def _prepare(self, call: Call, folder: Path, base: str) -> tuple[list[Path], list[str]]:
        """Writes the call's inputs. Returns those files, and its flags."""
        ports = self._ports(call.method)[0]
        shapes = _shapes_flag(ports, call.inputs)
        if shapes and not self._takes_shapes:
            raise Refused(_ONLY_THE_BOUND)
        files = [folder / f"{base}-{index}.bin" for index in range(len(ports))]
        for file, port, value in zip(files, ports, call.inputs, strict=True):
            file.write_bytes(port.encode(value) if port else encode_number(value))
        named = [f"--inputs={','.join(file.name for file in files)}"] if files else []
        return files, [f"--method_name={call.method}", *named, *shapes]

    def _exchange(self, inputs: Sequence[Path], flags: Sequence[str], into: Path) -> Answer:
        """Safe to repeat."""
        if inputs:
            self._link.push(inputs, self._folder)
        limit = self._device.timeout_s
        flags = [f"--model_path={self._program.name}", *flags, *self._data_flag]
        start = time.monotonic()
        answer = self._link.run(self._script(flags), seconds=limit + _GRACE_SECONDS)
        # BusyBox's timeout passes on the status of the process that it ended.
        if answer.status == _KILLED + signal.SIGTERM and time.monotonic() - start >= limit:
            answer = replace(answer, status=_TIMED_OUT)
        if answer.status and re.search(r"unknown command line flag.*input_shapes", answer.text):
            self._takes_shapes = False
            raise Refused(_ONLY_THE_BOUND)
        if answer.status:
            print(answer.text)
            raise self._failure(answer)
        self._link.pull(f"{self._folder}/out", into)
        return answer

    def _script(self, flags: Sequence[str]) -> str:
        device = self._device
        command = " ".join([*map(quote_path, device.runner), *map(shlex.quote, flags)])
        return "\n".join(
            [
                f"cd {shlex.quote(self._folder)} || exit 1",
                STOP_RUNNER,
                "rm -rf out && mkdir out || exit 1",
                *_exports(device),
                "limit=",
                f"command -v timeout >/dev/null && limit='timeout {math.ceil(device.timeout_s)}'",
                # It prints its outputs too, and only its log is wanted.
                f"$limit {command} >/dev/null 2>log </dev/null &",
                "echo $! >pid; wait $!; status=$?",
                "rm -f pid; tail -n 60 log; exit $status",
            ]
        )

    def _failure(self, answer: Answer) -> Exception:
        where = f"{self._name} on {self._device.address}"
        end = "\n".join(f"  {line}" for line in answer.text.splitlines()[-_LOG_END_LINES:])
        if answer.status in _CANNOT_START:
            return Unavailable(
                f"Cannot start {where}. Set the device's 'runner' to its full path there.\n{end}"
            )
        if answer.status == _TIMED_OUT:
            return DeviceError(
                f"{where} was stopped after {self._device.timeout_s:g} s. If it needs longer,"
                " raise the device's 'timeout_s'."
            )
        has_died = answer.status - _KILLED in set(signal.Signals)
        how = f"ended with status {answer.status}"
        how = f"died of {signal.Signals(answer.status - _KILLED).name}" if has_died else how
        said = _RUNTIME_ERROR.search(answer.text)
        cause = f"\nCaused by {said[1]}" if said else ""
        # With neither, the command never got as far as the program.
        kind = RunnerFailed if has_died or said else DeviceError
        return kind(f"{where} {how}.{cause}\nIts log ends with:\n{end}")

    def _read(self, base: Path, ports: Sequence[Port | None], shapes: Sequence[Any]) -> list[Any]:
        outputs: list[Any] = []
        for index, port in enumerate(ports):
            file = Path(f"{base}-{index}.bin")
            if port is None:
                outputs.append(None)
            elif file.exists() and port.could_be(file.stat().st_size):
                outputs.append(port.decode(file.read_bytes(), shapes[index]))
            else:
                wrote = f"{file.stat().st_size:,} bytes" if file.exists() else "no file"
                raise DeviceError(
                    f"{self._name} wrote {wrote} for output {index}, which has"
                    f" {'up to ' * port.is_dynamic}{port.most_bytes:,} bytes. Check that the"
                    " device has room, and that the runner takes --output_file."
                )
        return outputs


def _exports(device: RunnerDevice) -> list[str]:
    return [f"export {name}={quote_path(value)}" for name, value in device.env.items()]


def _shapes_flag(ports: Sequence[Port | None], values: Sequence[Any]) -> list[str]:
    """Only where it is needed, since older runners lack it."""
    shapes = [tuple(value.shape) if port else () for port, value in zip(ports, values, strict=True)]
    if shapes == [port.bound if port else () for port in ports]:
        return []
    return [f"--input_shapes={','.join('x'.join(map(str, shape)) for shape in shapes)}"]


def _seconds(log: str) -> float | None:
    """None from a runner that was built without logging."""
    times = [float(each) for each in _ITERATION.findall(log)]
    times = times or [float(total) / int(count) for count, total in _TOTAL.findall(log)]
    return min(times) / 1000 if times else None
