"""opgap as others install it, run from a folder whose names collide with its own."""

import json
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.helpers import ROOT, opgap_command

pytestmark = pytest.mark.system
UV = str(Path(sys.executable).parent / "uv")


def call(*command, cwd=None):
    return subprocess.run(
        [*map(str, command)], cwd=cwd, check=True, capture_output=True, text=True
    ).stdout


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """The working tree as a repository of its own, uncommitted changes included."""
    folder = tmp_path_factory.mktemp("clone")
    for name in call("git", "ls-files", "-co", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).exists():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name, follow_symlinks=False)
    call("git", "init", "-q", cwd=folder)
    call("git", "add", "-A", cwd=folder)
    call(
        "git",
        "-c",
        "user.name=test",
        "-c",
        "user.email=test@localhost",
        "commit",
        "-qm",
        "Copy",
        cwd=folder,
    )
    return folder


@pytest.mark.parametrize("route", ["wheel", "git"])
def test_an_installed_copy_runs_the_demo(server, clone, tmp_path, route):
    requirement = f"git+file://{clone}"
    if route == "wheel":
        call(UV, "build", "--out-dir", tmp_path / "dist", clone)
        (requirement,) = (tmp_path / "dist").glob("*.whl")
    venv = tmp_path / "venv"
    call(sys.executable, "-m", "venv", "--without-pip", venv)
    call(UV, "pip", "install", "--python", venv / "bin/python", "--no-deps", requirement)
    # The dependencies are borrowed from this environment, whose editable opgap is not.
    (packages,) = venv.glob("lib/python*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    project = tmp_path / "project"
    (project / "flows").mkdir(parents=True)
    for name in ("flows/__init__.py", "tasks.py", "configs.py"):
        (project / name).write_text("raise SystemExit('the wrong module was imported')")
    # Both routes install the same files, so once is enough for the whole demo.
    part = ["--target", "xnnpack-fp32"] if route == "git" else []
    result = opgap_command("run", "demo", *part, "--json", cwd=project, command=venv / "bin/opgap")
    assert result.returncode == 0, result.stderr
    sources = [
        culprit["source"]
        for cell in json.loads(result.stdout)["cells"]
        for culprit in cell["culprits"]
    ]
    assert sources[0].startswith(str(packages / "opgap/configs/demo_models.py"))
