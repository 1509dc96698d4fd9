"""A device that runs ExecuTorch's executor_runner, or a command with the same flags."""

import functools
import itertools
import json
import math
import re
import shlex
import signal
import tempfile
import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from opgap.artifacts.report.schema import RanOn
from opgap.configs.devices import RunnerDevice
from opgap.tasks.devices import server_mode
from opgap.tasks.devices.base import NO_HINTS, Execution, Hints, Refused, Session
from opgap.tasks.devices.links import (
    STOP_RUNNER,
    CommandResult,
    DeviceError,
    open_link,
    quote_path,
    retrying,
)
from opgap.tasks.devices.ports import Port, encode_number, read_ports
from opgap.tasks.devices.runner_logs import KILLED, failure_in, seconds_in
from opgap.tasks.graphs.samples import Call
from opgap.tasks.graphs.tensors import raw_bytes

_GRACE_SECONDS = 15.0
_TIMED_OUT = 124
_DESCRIBE = "getprop ro.product.model 2>/dev/null; uname -sm"
# The id of the runner itself, and not of the `timeout` around it.
_NOTING_ITS_ID = """sh -c 'echo $$ >runner; exec "$@"' sh"""
# An Android build logs there and not to the terminal. The log's daemon lags a little.
_LOGCAT = (
    '[ "$status" = 0 ] || sleep 1; logcat -d -v brief --pid="$(cat runner)" -T "$since" 2>/dev/null'
    " | grep -v '^-----'"
)
_NO_INPUT_SHAPES = (
    "This runner lacks --input_shapes, so it takes only the upper bound. Use a newer"
    " executor_runner, or opgap-runner."
)
_ONE_KIND_OF_CALL = (
    "executor_runner keeps the state of one method at one size. For a language model, set"
    " 'prefill: by_token'. Or else use opgap-runner."
)


class Runner:
    """One process for each call. With state, one for a sample's calls, if the runner can."""

    driver: str | None = None

    def __init__(self, device: RunnerDevice, folder: str) -> None:
        self.settings, self.folder, self.link = device, folder, open_link(device)
        self.name = " ".join(Path(word).name for word in device.runner)
        self.ran_on: RanOn = "device" if device.is_remote else "host"

    @property
    def keeps_state(self) -> bool:
        return self.takes("calls") or self.takes("server_mode")

    def takes(self, flag: str) -> bool:
        # gflags writes one dash.
        return bool(re.search(rf"(?<!\w)-{flag}\b", self._help))

    @functools.cached_property
    def _help(self) -> str:
        asking = f"{' '.join(map(quote_path, self.settings.runner))} --help 2>&1 </dev/null"
        script = "\n".join([f"cd {shlex.quote(self.folder)}", *self.exports(), asking])
        return retrying(lambda: self.link.run(script)).text

    def describe(self) -> str:
        answer = retrying(lambda: self.link.run(_DESCRIBE))
        system = " ".join(answer.output.decode(errors="replace").split())
        return f"{self.name} on {self.settings.address} ({system})"

    def open(self, program: Path, data: Path | None = None) -> Session:
        self.push([*filter(None, (program, data))])
        return RunnerSession(self, program, data)

    def push(self, files: Sequence[Path]) -> None:
        retrying(functools.partial(self.link.push, files, self.folder))

    def exports(self) -> list[str]:
        return [
            f"export {name}={quote_path(value)}"
            for name, value in self.settings.variables().items()
        ]

    def failure(self, answer: CommandResult) -> Exception:
        where = f"{self.name} on {self.settings.address}"
        if answer.status != _TIMED_OUT:
            return failure_in(answer, where)
        return DeviceError(
            f"{where} was stopped after {self.settings.timeout_s:g} s. If it needs longer, raise"
            " the device's 'timeout_s'."
        )


class RunnerSession:
    takes_shapes = True
    """Until the runner has refused --input_shapes."""

    def __init__(self, runner: Runner, program: Path, data: Path | None) -> None:
        self._runner, self.program = runner, program
        self._data_flag = [f"--data_path={data.name}"] if data else []
        self.ports = functools.cache(functools.partial(read_ports, program))
        self._made_ahead: deque[tuple[Call, Execution]] = deque()

    def call(self, method: str, inputs: Sequence[Any], hints: Hints = NO_HINTS) -> Execution:
        call = Call(method, inputs)
        if not (self._made_ahead and _is_same(self._made_ahead[0][0], call)):
            with tempfile.TemporaryDirectory() as scratch:
                made = self.run_process(call, hints, Path(scratch))
                self._made_ahead = deque(zip([call, *hints.later], made, strict=False))
        return self._made_ahead.popleft()[1]

    def reset(self) -> None:
        self._made_ahead.clear()

    def run_process(self, call: Call, hints: Hints, scratch: Path) -> Iterable[Execution]:
        """Makes this call, and those that are known to follow."""
        if (hints.earlier or hints.later) and self._runner.takes("calls"):
            return self._call_in_turn(hints.earlier, [call, *hints.later], scratch)
        if hints.earlier or hints.later:
            return self._serve(call, hints, scratch)
        files, flags = self._prepare(call, scratch, "input")
        flags += [f"--num_executions={hints.executions}", "--output_file=out/output"]
        seconds = seconds_in(self.exchange(files, flags, scratch).text)
        ports = self.ports(call.method)[1]
        shapes = [hints.shape_of(index - len(ports)) for index in range(len(ports))]
        outputs = self.read(f"{scratch}/output-{{}}.bin", ports, shapes)
        return [Execution(outputs, seconds[-1] if seconds else None, seconds[:-1])]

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
        self.exchange(files, ["--calls=calls.txt"], scratch)
        for turn, call in enumerate(wanted):
            facts = json.loads((scratch / f"call{turn}.json").read_text())
            ports = self.ports(call.method)[1]
            shapes = [facts["shapes"].get(str(index)) for index in range(len(ports))]
            outputs = self.read(f"{scratch}/call{turn}-{{}}.bin", ports, shapes)
            yield Execution(outputs, facts["milliseconds"] / 1000)

    def _serve(self, call: Call, hints: Hints, scratch: Path) -> Iterator[Execution]:
        """One process has one method, and one size for each input."""
        inputs, ports = self.ports(call.method)
        shapes = _shapes_flag(inputs, call.inputs)

        def fits(other: Call) -> bool:
            return other.method == call.method and _shapes_flag(inputs, other.inputs) == shapes

        tensors = [index for index, port in enumerate(ports) if port]
        if not (tensors and all(map(fits, hints.earlier))):
            raise Refused(_ONE_KIND_OF_CALL)
        # The shape of an output is only known for this call.
        is_fixed = not (shapes and any(port and port.is_dynamic for port in ports))
        later = [*itertools.takewhile(fits, hints.later)] if is_fixed else []
        turns = range(-len(hints.earlier), len(later) + 1)
        each = zip(turns, [*hints.earlier, call, *later], strict=True)
        files = [it for at, own in each for it in self.write_inputs(own, scratch, f"input{at}")]
        names = ",".join(f"{server_mode.INPUT}-{index}.bin" for index in range(len(inputs)))
        flags = ["--server_mode", f"--method_name={call.method}", f"--inputs={names}", *shapes]
        flags.append(f"--output_file={server_mode.OUTPUT}")
        self.exchange(files, flags, scratch, server_mode.feeder(turns, len(inputs), tensors))
        right = [hints.shape_of(index - len(ports)) for index in range(len(ports))]
        for turn in range(turns.stop):
            yield Execution(self.read(f"{scratch}/call{turn}-{{}}.bin", ports, right), None)

    def write_inputs(self, call: Call, folder: Path, base: str) -> list[Path]:
        ports = self.ports(call.method)[0]
        if _shapes_flag(ports, call.inputs) and not self.takes_shapes:
            raise Refused(_NO_INPUT_SHAPES)
        files = [folder / f"{base}-{index}.bin" for index in range(len(ports))]
        for file, port, value in zip(files, ports, call.inputs, strict=True):
            file.write_bytes(port.encode(value) if port else encode_number(value))
        return files

    def _prepare(self, call: Call, folder: Path, base: str) -> tuple[list[Path], list[str]]:
        """Writes the call's inputs. Returns those files, and its flags."""
        files = self.write_inputs(call, folder, base)
        named = [f"--inputs={','.join(file.name for file in files)}"] if files else []
        shapes = _shapes_flag(self.ports(call.method)[0], call.inputs)
        return files, [f"--method_name={call.method}", *named, *shapes]

    def exchange(
        self, inputs: Sequence[Path], flags: Sequence[str], into: Path, feeder: str = ":"
    ) -> CommandResult:
        """Sends the inputs, runs the runner, and fetches what it wrote to the folder 'out'.

        `feeder` is a shell command that writes its standard input.
        """
        return retrying(functools.partial(self._exchange, inputs, flags, into, feeder))

    def _exchange(
        self, inputs: Sequence[Path], flags: Sequence[str], into: Path, feeder: str
    ) -> CommandResult:
        """Safe to repeat."""
        runner, limit = self._runner, self._runner.settings.timeout_s
        if inputs:
            runner.link.push(inputs, runner.folder)
        flags = [f"--model_path={self.program.name}", *flags, *self._data_flag]
        start = time.monotonic()
        answer = runner.link.run(self._script(flags, feeder), seconds=limit + _GRACE_SECONDS)
        said = (answer.output.decode(errors="replace"), answer.errors)
        log, errors = map(runner.settings.without_secrets, said)
        answer = CommandResult(answer.status, log.encode(), errors)
        # BusyBox's timeout passes on the status of the process that it ended.
        if answer.status == KILLED + signal.SIGTERM and time.monotonic() - start >= limit:
            answer = replace(answer, status=_TIMED_OUT)
        if answer.status and re.search(r"unknown command line flag.*input_shapes", answer.text):
            self.takes_shapes = False
            raise Refused(_NO_INPUT_SHAPES)
        if answer.status:
            print(answer.text)
            raise runner.failure(answer)
        runner.link.pull(f"{runner.folder}/out", into)
        return answer

    def _script(self, flags: Sequence[str], feeder: str) -> str:
        device = self._runner.settings
        command = " ".join([*map(quote_path, device.runner), *map(shlex.quote, flags)])
        return "\n".join(
            [
                f"cd {shlex.quote(self._runner.folder)} || exit 1",
                STOP_RUNNER,
                f"rm -rf out runner {server_mode.OUTPUT}-* && mkdir out || exit 1",
                *self._runner.exports(),
                "limit=",
                f"command -v timeout >/dev/null && limit='timeout {math.ceil(device.timeout_s)}'",
                "since=$(date +%s).000",
                # It prints its outputs too, and only its log is wanted.
                f"({feeder}) | $limit {_NOTING_ITS_ID} {command} >/dev/null 2>log &",
                "echo $! >pid; wait $!; status=$?",
                "rm -f pid; cat log",
                *[_LOGCAT] * bool(device.adb),
                "exit $status",
            ]
        )

    def read(self, pattern: str, ports: Sequence[Port | None], shapes: Sequence[Any]) -> list[Any]:
        """The outputs' files have their index in the place of the pattern's last {}."""
        outputs: list[Any] = []
        for index, port in enumerate(ports):
            file = Path(str(index).join(pattern.rsplit("{}", 1)))
            if port is None:
                outputs.append(None)
            elif file.exists() and port.could_be(file.stat().st_size):
                outputs.append(port.decode(file.read_bytes(), shapes[index]))
            else:
                wrote = f"{file.stat().st_size:,} bytes" if file.exists() else "no file"
                raise DeviceError(
                    f"{self._runner.name} wrote {wrote} for output {index}, which has"
                    f" {'up to ' * port.is_dynamic}{port.most_bytes:,} bytes. Check that the"
                    " device has room, and that the runner takes opgap's flags."
                )
        return outputs


def _is_same(one: Call, other: Call) -> bool:
    """To the bit, since a NaN equals nothing."""

    def bits(value: Any) -> Any:
        is_tensor = isinstance(value, torch.Tensor)
        return (value.shape, bytes(raw_bytes(value))) if is_tensor else value

    return one.method == other.method and [*map(bits, one.inputs)] == [*map(bits, other.inputs)]


def _shapes_flag(ports: Sequence[Port | None], values: Sequence[Any]) -> list[str]:
    """Only where it is needed, since older runners lack it."""
    shapes = [tuple(value.shape) if port else () for port, value in zip(ports, values, strict=True)]
    if shapes == [port.bound if port else () for port in ports]:
        return []
    return [f"--input_shapes={','.join('x'.join(map(str, shape)) for shape in shapes)}"]
