"""Makes an environment ready for workers. Nothing is installed into one that is the user's."""

import contextlib
import functools
import json
import os
import platform
import shutil
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import replace
from importlib import metadata
from pathlib import Path

import platformdirs
from filelock import FileLock
from packaging.requirements import Requirement
from packaging.version import Version

from opgap.artifacts.keys import content_key
from opgap.configs.environments import Environment
from opgap.configs.errors import Unavailable
from opgap.tasks.workers.toolchain import LIBRARIES, Toolchain

CACHE_VARIABLE = "OPGAP_CACHE"
_LEAST_PYTHON, _LEAST_PYDANTIC = "3.10", "2.7"
_ONLY_FOR_THE_FLOW = {"prefect", "httpx", "jinja2", "netron", "rich", "typer", "uv"}
_ASK = "import json, platform, sys; print(json.dumps([platform.python_version(), sys.path[1:]]))"
_ASKING_SECONDS, _LAST_LINES = 60, 6
_READY, _LOCK = "ready", threading.RLock()
Tell = Callable[[str], None]


def toolchain_of(environment: Environment, run: str, tell: Tell) -> Toolchain:
    """It is looked at once for each run, since the user may change it between two."""
    if environment == Environment():
        return Toolchain.own()
    with _LOCK:
        known = _known(run)
        if environment not in known:
            try:
                known[environment] = _prepare(environment, tell)
            except Unavailable as error:
                known[environment] = error
    if isinstance(found := known[environment], Unavailable):
        raise Unavailable(str(found))
    return found


@functools.lru_cache(16)
def _known(run: str) -> dict[Environment, Toolchain | Unavailable]:
    return {}


def _prepare(environment: Environment, tell: Tell) -> Toolchain:
    python = _make(environment, tell) if environment.packages else str(environment.python)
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
    return replace(found, added=(str(_opgap_alone()), str(_lacking_packages(found, tell))))


def _look_at(python: str) -> Toolchain:
    try:
        said = subprocess.check_output(
            [python, "-c", _ASK],
            stdin=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            timeout=_ASKING_SECONDS,
        )
        version, path = json.loads(said.splitlines()[-1])
    except (OSError, subprocess.SubprocessError, ValueError, LookupError, TypeError):
        raise Unavailable(
            f"{python} does not run as a Python interpreter. Try it by hand."
        ) from None
    return Toolchain(python, version, tuple(path))


def _make(environment: Environment, tell: Tell) -> str:
    base = str(environment.python or sys.executable)
    named = {Requirement(it).name.lower() for it in environment.packages}
    packages = [*environment.packages, *["executorch"] * ("executorch" not in named)]
    key = content_key(packages, _look_at(base).python_version, environment.upgrade)
    with _in_the_cache(f"environments/{key}") as (folder, is_ready):
        python = str(folder / "bin/python")
        if is_ready and not environment.upgrade and Path(python).exists():
            return python
        tell(f"Installing {', '.join(packages)} into {folder}")
        install = "pip", "install", "--python", python, "--compile-bytecode"
        _uv("venv", "--python", base, "--allow-existing", str(folder))
        # Alone at first, to learn its torch. Most releases would let the newest be taken.
        own = [it for it in packages if Requirement(it).name.lower() == "executorch"]
        _uv(*install, "--no-deps", *["--upgrade"] * environment.upgrade, *own)
        torch = None if "torch" in named else _look_at(python).fitting_torch
        _uv(
            *install,
            *["--upgrade"] * environment.upgrade,
            *packages,
            f"torch=={torch}.*" if torch else "torch",
        )
    return python


def _opgap_alone() -> Path:
    """Without the packages beside it, which are for another Python and another torch."""
    package, installed = Path(__file__).parents[2], metadata.distribution("opgap")
    files = {name: installed.read_text(name) or "" for name in ("METADATA", "entry_points.txt")}
    with _in_the_cache(f"opgap/{content_key(str(package), files)}") as (folder, is_ready):
        if not is_ready:
            (folder / "opgap").symlink_to(package)
            (facts := folder / f"opgap-{installed.version}.dist-info").mkdir()
            for name, text in files.items():
                (facts / name).write_text(text, encoding="utf-8")
    return folder


def _lacking_packages(toolchain: Toolchain, tell: Tell) -> Path:
    needs = (it for it in map(Requirement, metadata.requires("opgap") or ()) if not it.marker)
    wanted = (it for it in needs if it.name not in {*_ONLY_FOR_THE_FLOW, *LIBRARIES})
    lacking = [str(it) for it in wanted if not toolchain.package(it.name)]
    # The user's own come first on the path, so what is added has to suit them.
    shared = {it: toolchain.version(it) for it in ("numpy", "typing-extensions", "cffi")}
    pins = [f"{name}=={version}" for name, version in shared.items() if version]
    key = content_key(lacking, pins, toolchain.minor, platform.machine())
    with _in_the_cache(f"workers/{key}") as (folder, is_ready):
        if lacking and not is_ready:
            tell(f"Installing what the workers need for Python {toolchain.minor} into {folder}")
            where = "--python", toolchain.python, "--target", str(folder / "site-packages")
            _uv("pip", "install", *where, "--compile-bytecode", *lacking, *pins)
    return folder / "site-packages"


@contextlib.contextmanager
def _in_the_cache(name: str) -> Iterator[tuple[Path, bool]]:
    """A folder, and whether it was once filled to the end. If not, it is empty."""
    cache = os.environ.get(CACHE_VARIABLE) or platformdirs.user_cache_dir("opgap")
    folder = Path(cache, name).expanduser().absolute()
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{folder}.lock"):
            if not (is_ready := (folder / _READY).exists()):
                shutil.rmtree(folder, ignore_errors=True)
                folder.mkdir()
            yield folder, is_ready
            (folder / _READY).touch()
    except OSError as error:
        raise Unavailable(
            f"Cannot use the cache: {error}. Set {CACHE_VARIABLE} to another folder."
        ) from None


def _uv(*arguments: str) -> None:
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
