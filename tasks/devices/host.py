"""The ExecuTorch runtime in this machine's wheel."""

import contextlib
import functools
import platform
import re
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from executorch.runtime import Runtime

from opgap.tasks.compat.runtime import WITHOUT_COPIES, load_program, reset_threadpool

# The quantized kernels come second. Loaded first, they bind the runtime to torch's copy of cpuinfo,
# which finds no CPU features, so XNNPACK takes slower kernels that round differently.
# isort: split
import executorch.kernels.quantized  # noqa: F401

from opgap.artifacts.report.schema import RanOn
from opgap.configs.errors import USE_A_DEVICE, Unavailable
from opgap.tasks.devices.base import NO_HINTS, Execution, Hints, Session
from opgap.tasks.devices.board_runner import Loaded


@dataclass
class Host:
    delegate: str = ""
    """What runs the delegates, where the wheel does not do that alone."""
    ran_on: RanOn = "host"
    driver: str | None = None
    threads: int = 1
    """Cells run side by side, one to a core."""
    profiles: bool = False
    keeps_state = True

    def describe(self) -> str:
        name = platform.processor()
        with contextlib.suppress(OSError):
            found = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
            name = found[1] if found else name
        machine = f"{name} ({platform.system()} {platform.machine()})".strip()
        return f"{self.delegate}, {machine}" if self.delegate else machine

    def open(self, program: Path, data: Path | None = None) -> Session:
        kind = _ProfiledSession if self.profiles else HostSession
        return kind(program, self.threads, data_path=data)


class HostSession:
    def __init__(self, program: Path | bytes, threads: int = 1, **options: Any) -> None:
        reset_threadpool(threads)
        load = functools.partial(load_program, program, **options)
        read = program.read_bytes if isinstance(program, Path) else lambda: program
        self._open = functools.partial(Loaded, load, read)
        self.loaded = self._open()

    def call(self, method: str, inputs: Sequence[Any], hints: Hints = NO_HINTS) -> Execution:
        loaded = self.loaded.method(method)
        start = time.perf_counter()
        outputs = loaded.execute(inputs, **WITHOUT_COPIES)
        return Execution(outputs, time.perf_counter() - start)

    def reset(self) -> None:
        # First, or both would hold the packed weights.
        del self.loaded
        self.loaded = self._open()


class _ProfiledSession(HostSession):
    def __init__(self, program: Path, threads: int, **options: Any) -> None:
        super().__init__(program, threads, enable_etdump=True, debug_buffer_size=0, **options)

    def call(self, method: str, inputs: Sequence[Any], hints: Hints = NO_HINTS) -> Execution:
        execution = super().call(method, inputs, hints)
        with tempfile.TemporaryDirectory() as folder:
            etdump = Path(folder, "etdump")
            self.loaded.owner(method).write_etdump_result_to_file(str(etdump), f"{folder}/unused")
            return replace(execution, etdump=etdump.read_bytes() if etdump.exists() else b"")


def has_backend(delegate_id: str) -> bool:
    return delegate_id in Runtime.get().backend_registry.registered_backend_names


def require_backend(delegate_id: str, remedy: str = USE_A_DEVICE) -> None:
    if not has_backend(delegate_id):
        raise Unavailable(f"This machine's ExecuTorch runtime has no {delegate_id}. {remedy}")
