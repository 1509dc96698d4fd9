"""Installs qemu, an Arm Python and ExecuTorch's Arm wheel into the cache, and checks them."""

import asyncio
import pickle
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING

from packaging.requirements import Requirement

from opgap.artifacts.cache import cache_path, in_the_cache
from opgap.artifacts.keys import file_digest
from opgap.configs.errors import ConfigError, OpgapError, Unavailable
from opgap.tasks.devices.emulator.installation import PYTHON, Checked, Installation
from opgap.tasks.stages.pool import POOL, InWorker
from opgap.tasks.workers.environments import Tell, run_uv
from opgap.tasks.workers.messages import Limits
from opgap.tasks.workers.toolchain import Toolchain

if TYPE_CHECKING:
    from opgap.tasks.stages import emulator_checkup as job
else:
    job = InWorker("opgap.tasks.stages.emulator_checkup")

_QEMU = "qemu-execve-aarch64"
_ARM_PYTHON = (f"python={PYTHON}", "libstdcxx", "sysroot_linux-aarch64=2.34")
_LIMITS = Limits(seconds=600, memory_bytes=None)


def set_up_emulator(
    toolchain: Toolchain, qemu: str | None, channel: str, with_llm: bool, tell: Tell
) -> Checked:
    if sys.platform != "linux":
        raise Unavailable(
            "qemu runs Arm programs only on Linux. A Mac with Apple's silicon runs XNNPACK's Arm"
            " kernels itself, with no 'cpu'."
        )
    if qemu and not shutil.which(qemu):
        raise ConfigError(f"--qemu: '{qemu}' is no program. Give the path of qemu-aarch64.")
    program = Path(shutil.which(qemu) or "").absolute() if qemu else _install_qemu(channel, tell)
    version = _version_of(program)
    home = Installation.for_programs_of(toolchain.versions["executorch"])
    with in_the_cache(home.name) as (folder, is_ready):
        if not is_ready:
            tell(f"Installing Python and ExecuTorch {home.release} for Arm into {folder}")
            _install_packages(_ARM_PYTHON, "linux-aarch64", channel, folder)
            _install_wheels([f"executorch=={home.release}", "numpy"], home.packages)
            # The wheel links CUDA's runtime, though nothing here calls it.
            _install_wheels(_needs_of(home, "nvidia-cuda-runtime"), home.packages)
    if with_llm:
        with in_the_cache(home.llm_name) as (folder, is_ready):
            if not is_ready:
                tell(f"Installing the libraries of torch for Arm into {folder}")
                _install_wheels([*_needs_of(home, "torch"), "nvidia-cuda-cupti==13.*"], folder)
    tell("Giving each core programs whose answers are known")
    unchecked = Checked(qemu=program, digest=file_digest(program), version=version, problems={})
    reply, _ = POOL.run(str(job.check_cores), (unchecked,), _LIMITS, toolchain=toolchain)
    if not reply.result:
        raise OpgapError(f"The emulator could not be checked: {reply.failure}")
    checked: Checked = pickle.loads(reply.result)
    home.record.write_text(checked.model_dump_json())
    return checked


def _install_qemu(channel: str, tell: Tell) -> Path:
    with in_the_cache("arm/qemu") as (folder, is_ready):
        if not is_ready:
            tell(f"Installing qemu into {folder}")
            _install_packages([f"{_QEMU}>=10.2"], None, channel, folder)
    return folder / "bin" / _QEMU


def _version_of(qemu: Path) -> str:
    said = subprocess.run([qemu, "--version"], capture_output=True, text=True, errors="replace")
    if not (found := re.match(r"qemu\S*-aarch64\S* version (\S+)", said.stdout)):
        raise ConfigError(f"{qemu} is not qemu's user mode for aarch64, as qemu-aarch64 is.")
    return f"qemu {found[1]}"


def _install_packages(specs: Sequence[str], platform: str | None, channel: str, into: Path) -> None:
    import rattler

    async def install(downloads: Path) -> None:
        subdir = rattler.Subdir(platform) if platform else rattler.Subdir.current()
        records = await rattler.solve(
            [channel],
            specs,
            gateway=rattler.Gateway(cache_dir=downloads),
            platforms=[subdir, "noarch"],
            virtual_packages=rattler.VirtualPackage.detect(),
        )
        # qemu's package asks for Arm's C library, which the Arm Python has a copy of.
        records = [it for it in records if platform or "_linux-aarch64" not in it.name.normalized]
        await rattler.install(
            records,
            into,
            cache_dir=downloads,
            platform=subdir,
            execute_link_scripts=False,
            show_progress=False,
        )

    with tempfile.TemporaryDirectory(dir=cache_path("arm")) as downloads:
        try:
            asyncio.run(install(Path(downloads)))
        # Its errors have no common base.
        except Exception as error:
            other = (
                "" if platform else " Or install qemu-aarch64 yourself, and name it with --qemu."
            )
            raise Unavailable(
                f"Cannot install {specs[0]}: {' '.join(str(error).split()).rstrip('.')}. For a"
                f" mirror of conda-forge, give --channel.{other}"
            ) from None


def _install_wheels(requirements: Sequence[str], into: Path) -> None:
    run_uv(
        *("pip", "install", "--no-deps", "--only-binary", ":all:", "--target", str(into)),
        *("--python", sys.executable, "--python-version", PYTHON),
        *("--python-platform", "aarch64-manylinux_2_34", *requirements),
    )


def _needs_of(home: Installation, name: str) -> list[str]:
    """As the Arm wheel asks for that package."""
    (wheel,) = metadata.distributions(name="executorch", path=[str(home.packages)])
    needs = map(Requirement, wheel.requires or ())
    return [next((f"{name}{it.specifier}" for it in needs if it.name == name), name)]
