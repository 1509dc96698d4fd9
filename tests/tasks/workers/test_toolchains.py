"""Environments that cannot run a worker, and other systems."""

import os
import subprocess
import sys
import sysconfig
from importlib import metadata

import pytest
from packaging.requirements import Requirement

from opgap.configs.environments import Environment
from opgap.configs.errors import Unavailable
from opgap.tasks.workers.environments import toolchain_of
from opgap.tasks.workers.messages import Blame, Limits
from opgap.tasks.workers.pool import WorkerPool
from opgap.tasks.workers.toolchain import Toolchain
from tests.helpers import opgap_command

TINY = ["tests.models.shapes:tiny"], ["portable-fp32"]


def install(folder, name, version, needs=""):
    (facts := folder / f"{name}-{version}.dist-info").mkdir()
    requires = f"Requires-Dist: {needs}\n" * bool(needs)
    (facts / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n{requires}")
    return facts


@pytest.fixture
def packages(tmp_path):
    """Those of an empty environment."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv"], check=True)
    return next(tmp_path.glob("venv/lib/*/site-packages"))


def test_a_cell_says_what_it_ran_in(cases):
    found = cases.cells[0].environment
    assert (found.name, found.python) == ("default", sys.version.split()[0])
    names = "executorch", "torch", "torchao"
    assert [getattr(found, it) for it in names] == [*map(metadata.version, names)]


def test_one_without_executorch_is_not_run_and_the_others_are(sweep, packages, tmp_path):
    run = sweep(*TINY, environments={"bare": str(tmp_path / "venv"), "own": {}})
    bare, own = run.cells
    assert (bare.verdict, own.verdict, bare.environment.name) == ("not_run", "pass", "bare")
    assert "has no ExecuTorch" in bare.not_run_reason
    assert not [*packages.iterdir()]


def test_a_torch_that_does_not_fit_gets_one_sentence(sweep, packages, tmp_path):
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    install(packages, "torch", "9.9.0")
    (packages / "torch.py").write_text("raise ImportError('undefined symbol: _ZN3c10')")
    (cell,) = sweep(*TINY, python=str(tmp_path / "venv")).cells
    assert (cell.verdict, cell.warnings) == ("not_run", ())
    assert cell.not_run_reason == (
        f"ExecuTorch 1.6.0 was built for torch 2.15, and {tmp_path}/venv/bin/python has torch"
        " 9.9.0: install 'torch==2.15.*' there."
    )


@pytest.mark.parametrize(
    ("release", "needs", "torch", "fits"),
    [
        ("1.4.1", "torch>=2.13.0a0", "2.13.1+cpu", True),
        ("1.4.1", "torch>=2.13.0a0", "2.16.0", False),
        ("1.5.1", "", "2.16.0", False),
        ("1.9.0", "", "3.0", True),
    ],
)
def test_the_least_torch_that_a_release_allows_is_the_one_that_fits(
    tmp_path, release, needs, torch, fits
):
    install(tmp_path, "executorch", release, needs)
    install(tmp_path, "torch", torch)
    assert (Toolchain("python", "3.11.0", (str(tmp_path),)).misfit is None) == fits


def test_a_fork_with_a_releases_number_and_an_edited_checkout_reuse_no_result(tmp_path):
    def digest():
        homes = {"executorch": [str(tmp_path / "checkout")]}
        return Toolchain("python", "3.11.0", [str(tmp_path)], homes).digest

    facts = install(tmp_path, "executorch", "1.6.0")
    (facts / "RECORD").write_text("executorch/a.py,sha256=one,1\n")
    release = digest()
    (facts / "RECORD").write_text("executorch/a.py,sha256=other,1\n")
    fork = digest()
    (tmp_path / "checkout").mkdir()
    (tmp_path / "checkout/a.py").touch()
    checkout = digest()
    assert digest() == checkout
    os.utime(tmp_path / "checkout/a.py", (0, 0))
    assert len({release, fork, checkout, digest()}) == 4


def test_no_file_in_the_working_folder_is_imported_to_look_at_one(packages, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "platform.py").write_text("raise SystemExit(1)")
    with pytest.raises(Unavailable, match="has no ExecuTorch"):
        toolchain_of(Environment(python=tmp_path / "venv/bin/python"), str(tmp_path), print)


def test_without_fork_a_crash_in_the_imports_is_no_fault_of_the_job(tmp_path, monkeypatch):
    (tmp_path / "crashing.py").write_text("import os\nos.abort()")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("OPGAP_WORKERS", "spawn")
    # Larger than a socket's buffer.
    reply, _ = WorkerPool("crashing", dict).run("os:getpid", (bytes(1 << 20),), Limits(60, None))
    assert (reply.blame, "The workers do not start" in reply.failure) == (Blame.SET_UP, True)


@pytest.mark.parametrize("command", ["run demo", "show", "doctor", "--help"])
def test_on_windows_every_command_says_to_use_wsl(command):
    script = (
        "import sys, typer, rich.console; sys.modules.update(fcntl=None, resource=None);"
        "from opgap.cli.main import main; sys.platform = 'win32'; main()"
    )
    done = opgap_command("-c", script, *command.split(), command=sys.executable)
    assert (done.returncode, done.stderr.count("\n"), "WSL" in done.stderr) == (1, 1, True)


def test_installing_opgap_moves_no_library_that_exports():
    needs = map(Requirement, metadata.requires("opgap"))
    watched = [it for it in needs if it.name in ("torch", "executorch", "torchao", "transformers")]
    assert {it.name for it in watched} == {"executorch", "transformers"}
    assert [str(it) for it in watched if it.specifier] == []
