"""Where `opgap setup arm` puts the emulator, and which cores it has found right."""

import contextlib
from dataclasses import dataclass
from pathlib import Path

from packaging.version import Version
from pydantic import ValidationError

from opgap.artifacts.cache import cache_path, is_filled
from opgap.artifacts.formats import FORMAT, Record
from opgap.artifacts.keys import file_digest
from opgap.configs.cores import CORES
from opgap.configs.errors import Unavailable

SET_UP = "opgap setup arm"
PYTHON = "3.12"
# The first whose runtime does without torch. A runtime takes the programs of earlier releases.
_OLDEST_RUNTIME = "1.6.0"


class Checked(Record):
    """What the known answers have shown of one qemu."""

    format: int = FORMAT
    qemu: Path
    digest: str
    version: str
    problems: dict[str, str | None]
    """By core."""


@dataclass(frozen=True)
class Installation:
    release: str
    """Of the ExecuTorch in it."""

    @classmethod
    def for_programs_of(cls, release: str) -> "Installation":
        return cls(max(Version(release).public, _OLDEST_RUNTIME, key=Version))

    @property
    def name(self) -> str:
        """In the cache."""
        return f"arm/executorch-{self.release}"

    @property
    def llm_name(self) -> str:
        return f"{self.name}-llm"

    @property
    def packages(self) -> Path:
        return cache_path(self.name) / f"lib/python{PYTHON}/site-packages"

    @property
    def record(self) -> Path:
        return cache_path(f"{self.name}.json")

    def require(self, cpu: str) -> Checked:
        """Only a core that has given the known answers may judge a program."""
        checked = None
        with contextlib.suppress(OSError, ValidationError):
            found = Checked.model_validate_json(self.record.read_bytes())
            checked = found if file_digest(found.qemu) == found.digest else None
        if checked is None or cpu not in checked.problems:
            raise Unavailable(
                f"The Arm emulator is not set up for ExecuTorch {self.release}. Run '{SET_UP}',"
                " with any --python that the check has."
            )
        if problem := checked.problems[cpu]:
            raise Unavailable(
                f"{checked.version} is wrong as a {CORES[cpu].title}: {problem} Run '{SET_UP}'"
                " without --qemu, or with a newer one."
            )
        return checked

    def python(self, qemu: Path, cpu: str) -> list[str]:
        """The command that starts Python on that core."""
        home = cache_path(self.name)
        return [
            *(str(qemu), "-cpu", CORES[cpu].qemu),
            *("-L", str(home / "aarch64-conda-linux-gnu/sysroot")),
            *("-E", "LD_LIBRARY_PATH=$ORIGIN/../lib"),
            *(str(home / f"bin/python{PYTHON}"), "-I"),
        ]

    def libraries(self, namespace: str) -> list[Path] | None:
        """Those with the kernels of a namespace that is not ExecuTorch's core, if there are any."""
        if namespace == "torchao":
            return [self.packages / "executorch/lib/libexecutorch_kernels_torchao.so"]
        if namespace != "llama":
            return None
        if not is_filled(llm := cache_path(self.llm_name)):
            raise Unavailable(
                f"The program uses ExecuTorch's kernels for language models. Run '{SET_UP} --llm'."
            )
        return [
            *llm.glob("nvidia/*/lib/libcupti.so.*"),
            llm / "torch/lib/libtorch_cpu.so",
            self.packages / "executorch/extension/llm/custom_ops/libcustom_ops_aot_lib.so",
        ]
