"""Makes an environment ready for workers. Nothing is installed into one that is the user's."""

import functools
import json
import os
import platform
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import replace
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from opgap.artifacts.cache import in_the_cache
from opgap.artifacts.keys import content_key
from opgap.configs.backends import entry_points
from opgap.configs.environments import Environment
from opgap.configs.errors import Unavailable
from opgap.tasks.workers import survey
from opgap.tasks.workers.toolchain import Toolchain

_LEAST_PYTHON, _LEAST_PYDANTIC = "3.10", "2.7"
_ONLY_FOR_THE_FLOW = {"prefect", "httpx", "jinja2", "netron", "rich", "typer", "uv"}
_ASKING_SECONDS, _LAST_LINES = 60, 6
_LOCK = threading.RLock()
Tell = Callable[[str], None]


def toolchain_of(
    environment: Environment, run: str, tell: Tell, may_upgrade: bool = False
) -> Toolchain:
    """It is looked at once for each run, since the user may change it between two."""
    if environment == Environment():
        return Toolchain.own()
    with _LOCK:
        known = _known(run)
        if environment not in known:
            try:
                known[environment] = _prepare(environment, tell, may_upgrade)
            except Unavailable as error:
                known[environment] = error
    if isinstance(found := known[environment], Unavailable):
        raise Unavailable(str(found))
    return found


@functools.lru_cache(16)
def _known(run: str) -> dict[Environment, Toolchain | Unavailable]:
    return {}


def _prepare(environment: Environment, tell: Tell, may_upgrade: bool) -> Toolchain:
    python = str(environment.python)
    python = _make(environment, tell, may_upgrade) if environment.packages else python
    found = _look_at(python)
    if Version(found.minor) < Version(_LEAST_PYTHON):
        raise Unavailable(
            f"{python} is Python {found.minor}. Workers need {_LEAST_PYTHON} or later."
        )
    if "executorch" not in found.versions:
        raise Unavailable(
            f"{python} has no ExecuTorch. Name the environment that exports your model."
        )
    if Version(pydantic := found.version("pydantic") or _LEAST_PYDANTIC) < Version(_LEAST_PYDANTIC):
        raise Unavailable(
            f"{python} has pydantic {pydantic}, and opgap shadows none of your packages. Upgrade it"
            f" to {_LEAST_PYDANTIC} or later, or list the environment's 'packages' in a sweep file."
        )
    last = os.pathsep.join(map(str, [_lacking_packages(found, tell), *_plug_ins(found)]))
    return replace(found, added=(str(_alone(metadata.distribution("opgap"), "opgap")), last))


def _look_at(python: str) -> Toolchain:
    try:
        said = subprocess.check_output(
            [python, survey.__file__],
            stdin=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            timeout=_ASKING_SECONDS,
        )
        version, path, homes = json.loads(said.splitlines()[-1])
    except (OSError, subprocess.SubprocessError, ValueError, LookupError, TypeError):
        raise Unavailable(
            f"{python} does not run as a Python interpreter. Try it by hand."
        ) from None
    return Toolchain(python, version, path, homes)


def _make(environment: Environment, tell: Tell, may_upgrade: bool) -> str:
    base = str(environment.python or sys.executable)
    named = {Requirement(it).name.lower() for it in environment.packages}
    packages = [*environment.packages, *["executorch"] * ("executorch" not in named)]
    key = content_key(packages, _look_at(base).python_version, environment.upgrade)
    with in_the_cache(f"environments/{key}") as (folder, is_ready):
        python = str(folder / "bin/python")
        if is_ready and not (environment.upgrade and may_upgrade) and Path(python).exists():
            return python
        tell(f"Installing {', '.join(packages)} into {folder}")
        install = "pip", "install", "--python", python, "--compile-bytecode"
        run_uv("venv", "--python", base, "--allow-existing", str(folder))
        # Alone at first, to learn its torch. Most releases would let the newest be taken.
        own = [it for it in packages if Requirement(it).name.lower() == "executorch"]
        run_uv(*install, "--no-deps", *["--upgrade"] * environment.upgrade, *own)
        torch = None if "torch" in named else _look_at(python).fitting_torch
        run_uv(
            *install,
            *["--upgrade"] * environment.upgrade,
            *packages,
            f"torch=={torch}.*" if torch else "torch",
        )
    return python


def _plug_ins(toolchain: Toolchain) -> Iterator[Path]:
    """The backends that are installed beside opgap, and not in the environment."""
    for point in entry_points().values():
        package = point.module.partition(".")[0]
        # A namespace, such as executorch, would bring what belongs to another release.
        is_whole = getattr(find_spec(package), "origin", None) and package != "opgap"
        if is_whole and point.dist and not toolchain.package(point.dist.name):
            yield _alone(point.dist, package)


def _alone(installed: metadata.Distribution, package: str) -> Path:
    """Without the packages beside it, which are for another Python and another torch."""
    code = Path(getattr(find_spec(package), "origin", ""))
    code = code.parent if code.stem == "__init__" else code
    files = {name: installed.read_text(name) or "" for name in ("METADATA", "entry_points.txt")}
    with in_the_cache(f"opgap/{content_key(str(code), files)}") as (folder, is_ready):
        if not is_ready:
            (folder / code.name).symlink_to(code)
            name = canonicalize_name(installed.name).replace("-", "_")
            (facts := folder / f"{name}-{installed.version}.dist-info").mkdir()
            for name, text in files.items():
                (facts / name).write_text(text, encoding="utf-8")
    return folder


def _lacking_packages(toolchain: Toolchain, tell: Tell) -> Path:
    needs = (it for it in map(Requirement, metadata.requires("opgap") or ()) if not it.marker)
    wanted = (it for it in needs if it.name not in {*_ONLY_FOR_THE_FLOW, *survey.LIBRARIES})
    lacking = [str(it) for it in wanted if not toolchain.package(it.name)]
    # The user's own come first on the path, so what is added has to suit them.
    shared = {it: toolchain.version(it) for it in ("numpy", "typing-extensions", "cffi")}
    pins = [f"{name}=={version}" for name, version in shared.items() if version]
    key = content_key(lacking, pins, toolchain.minor, platform.machine())
    with in_the_cache(f"workers/{key}") as (folder, is_ready):
        if lacking and not is_ready:
            tell(f"Installing what the workers need for Python {toolchain.minor} into {folder}")
            where = "--python", toolchain.python, "--target", str(folder / "site-packages")
            run_uv("pip", "install", *where, "--compile-bytecode", *lacking, *pins)
    return folder / "site-packages"


def run_uv(*arguments: str) -> None:
    # Only now, since workers import this module and have no uv.
    from uv import find_uv_bin

    command = [find_uv_bin(), "--quiet", "--no-python-downloads", *arguments]
    done = subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
    )
    if done.returncode:
        said = " ".join(" ".join(done.stderr.splitlines()[-_LAST_LINES:]).split())
        raise Unavailable(
            f"uv could not install the environment's packages: {said} If they come from a mirror,"
            " set UV_DEFAULT_INDEX, since uv does not read pip's settings."
        )
