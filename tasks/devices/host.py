"""The ExecuTorch runtime in this machine's wheel."""

import contextlib
import platform
import re
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import executorch.kernels.quantized  # noqa: F401  Registers the quantize and dequantize kernels.
from executorch.extension.pybindings.portable_lib import _unsafe_reset_threadpool
from executorch.runtime import Runtime

from opgap.artifacts.report import RanOn
from opgap.tasks.devices.base import Call, Execution


class Host:
    ran_on: RanOn = "host"
    driver: str | None = None

    def describe(self) -> str:
        name = platform.processor()
        with contextlib.suppress(OSError):
            found = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
            name = found[1] if found else name
        return f"{name} ({platform.system()} {platform.machine()})".strip()

    def run(self, program: Path, calls: Iterable[Call], is_stateful: bool) -> Iterator[Execution]:
        # Cells run side by side, one to a core.
        _unsafe_reset_threadpool(1)
        method = None
        for call in calls:
            if method is None or is_stateful:
                loaded = Runtime.get().load_program(program)
                method = loaded.load_method("forward")
            start = time.perf_counter()
            outputs = method.execute(call.inputs, clone_outputs=False)
            yield Execution(outputs, time.perf_counter() - start)

    def dump(
        self, program: Path, inputs: Sequence[Any], buffer_bytes: int, etdump: Path, buffer: Path
    ) -> Sequence[Any]:
        """Runs one sample, and writes its ETDump and debug buffer."""
        _unsafe_reset_threadpool(1)
        loaded = Runtime.get().load_program(
            program, enable_etdump=True, debug_buffer_size=buffer_bytes
        )
        outputs: Sequence[Any] = loaded.load_method("forward").execute(inputs)
        loaded.write_etdump_result_to_file(str(etdump), str(buffer))
        return outputs
