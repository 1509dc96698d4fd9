"""One warm worker pool serves all tests of a pytest process, and one server those that need it."""

import gc
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import settings

# Before Prefect is imported: the tests must not touch the developer's own server or database.
for name in [name for name in os.environ if name.startswith(("PREFECT_", "OPGAP_STORE"))]:
    del os.environ[name]
PREFECT_HOME = tempfile.mkdtemp(prefix="opgap-tests-")
os.environ.update(PREFECT_HOME=PREFECT_HOME, DO_NOT_TRACK="1", QNN_SDK_ROOT="")
os.environ.update(OPENVINO_TELEMETRY_OPTOUT="1", XDG_STATE_HOME=PREFECT_HOME)
os.environ["OPGAP_CACHE"] = f"{PREFECT_HOME}/cache"
# Two pytest processes fill the cores, so torch's idle threads must not spin.
os.environ["OMP_WAIT_POLICY"] = "passive"
STARTUP = str(Path(__file__).with_name("startup"))
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [STARTUP, os.environ.get("PYTHONPATH")]))
# A shell's background jobs ignore Ctrl-C, as nohup's do SIGHUP, and children would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
if signal.getsignal(signal.SIGHUP) is signal.SIG_IGN:
    signal.signal(signal.SIGHUP, lambda *_: None)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


def pytest_collection_finish():
    # Otherwise each full collection walks all of torch and ExecuTorch, during every lowering.
    gc.freeze()
    gc.set_threshold(50_000)


def pytest_unconfigure():
    from tests.helpers import SERVERS

    SERVERS.close()
    gc.unfreeze()
    shutil.rmtree(PREFECT_HOME, ignore_errors=True)


@pytest.fixture(scope="session")
def server():
    from tests.helpers import shared_server

    return shared_server()


@pytest.fixture(scope="session")
def store(tmp_path_factory):
    return tmp_path_factory.mktemp("shared") / "store"


@pytest.fixture(scope="session")
def sweep(store, tmp_path_factory):
    """Runs a sweep file with the given fields, and returns the run."""
    from tests.helpers import run_in_prefect, run_plainly, write_sweep

    def run(models, targets, store=store, in_prefect=False, **fields):
        file = write_sweep(tmp_path_factory.mktemp("sweep"), models, targets, **fields)
        return (run_in_prefect if in_prefect else run_plainly)(store, sweep_file=str(file))

    return run


@pytest.fixture(scope="session")
def cases(sweep):
    names = "healthy", "fractional_resize", "clamp_then_relu", "wrapped_index"
    models = [f"tests.models.cases:{name}" for name in names]
    return sweep(models, ["portable-fp32", "xnnpack-fp32"], name="cases", in_prefect=True)


@pytest.fixture(scope="session")
def crashes(sweep):
    models = [f"tests.models.cases:{name}" for name in ("prelu_on_sequence", "grey_channels_last")]
    return sweep(models, ["xnnpack-fp32"], name="crashes", in_prefect=True, search_s=600)


@pytest.fixture(scope="session")
def precisions(sweep):
    targets = ["xnnpack-fp32", "xnnpack-fp16", "xnnpack-int8"]
    return sweep(["tests.models.cases:healthy"], targets, name="precisions", in_prefect=True)


@pytest.fixture(scope="session")
def nights(server, tmp_path_factory):
    """Three runs of one sweep: healthy, after an edit that brings in a fault, and fixed."""
    import opgap
    from tests.helpers import write_sweep
    from tests.models.edited import HOSTILE_NAME, model_code

    folder = tmp_path_factory.mktemp("nights")
    file = write_sweep(
        folder,
        [{"name": HOSTILE_NAME, "source": "model.py:build"}],
        ["xnnpack-fp32"],
        name="nights",
    )
    runs = []
    for layer in ("", 'nn.Upsample(scale_factor=1.7, mode="bilinear"),', ""):
        (folder / "model.py").write_text(model_code(layer))
        runs.append(opgap.run_sweep(file, store=folder / "store"))
    return SimpleNamespace(runs=runs, store=folder / "store", folder=folder, file=file)


@pytest.fixture(scope="session")
def plugin_folder(tmp_path_factory):
    """Where pip has installed the package in tests/plugin."""
    from tests.helpers import ROOT

    folder = tmp_path_factory.mktemp("plugin")
    source = shutil.copytree(ROOT / "tests/plugin", folder / "source")
    options = "--quiet --no-index --no-deps --no-build-isolation --target".split()  # noqa: SIM905
    subprocess.run(
        [sys.executable, "-m", "pip", "install", *options, folder / "site", source], check=True
    )
    return folder / "site"


@pytest.fixture(scope="module")
def plugin(plugin_folder):
    """That package, for this process, its workers and the commands that it runs."""
    from opgap.configs.backends import entry_points

    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(plugin_folder)
        patch.setenv("PYTHONPATH", str(plugin_folder), prepend=os.pathsep)
        entry_points.cache_clear()
        yield
    entry_points.cache_clear()
