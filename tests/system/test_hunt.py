"""Short hunts on the real backend."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from opgap.artifacts.hunts.folder import HuntFolder
from opgap.artifacts.store.opening import open_store
from opgap.configs.hunt import HuntRequest
from opgap.flows.commands.deployments import Nightly
from opgap.flows.commands.launch import launch_hunt
from opgap.flows.executor import Executor
from opgap.flows.hunting import Hunting
from opgap.flows.observer import Observer
from tests.helpers import OLDER, environment, opgap_command, plug_in, write_sweep
from tests.planted_passes import MENDED, WrongXnnpackTarget

pytestmark = pytest.mark.system


@pytest.fixture(scope="module")
def plugged():
    with pytest.MonkeyPatch.context() as patch:
        plug_in(patch, "wrong", WrongXnnpackTarget)
        yield


@pytest.fixture(scope="module")
def first(plugged, server, tmp_path_factory):
    store = tmp_path_factory.mktemp("hunt") / "store"
    # That is one batch on any machine, and this seed's has a graph that ends in a ReLU.
    request = HuntRequest(targets=["wrong-fp32"], minutes=0.001, seed=35, store=str(store))
    result = launch_hunt(request, Observer())
    return store, result, next(it for it in result.findings if it.ops == ("relu",))


def hunt_again(store, **options):
    request, executor = HuntRequest(minutes=0.001, seed=1, **options), Executor(2)
    run = HuntFolder.start(open_store(store))
    return Hunting(run, request, request.load(), executor, executor).hunt()


def test_a_planted_fault_is_found_once_with_its_pass_and_a_script(first):
    _, result, planted = first
    assert (planted.kind, planted.pass_name, planted.target) == (
        "wrong",
        "PReLUReshapePass",
        "wrong-fp32",
    )
    assert [it.pass_name for it in result.findings].count("PReLUReshapePass") == 1
    assert (planted.id in result.new, planted.first_run, result.fails) == (True, result.run, True)
    folder = Path(planted.repro).parent
    assert "import opgap" not in Path(planted.repro).read_text()
    assert "WRONG" in (folder / "report.md").read_text()
    mended = subprocess.run(
        [sys.executable, "repro.py"], cwd=folder, env=environment(**{MENDED: 1})
    )
    assert mended.returncode == 0
    assert "| relu | float32 | contiguous |" in Path(result.support_table).read_text()


def test_later_nights_say_what_is_still_there_and_what_was_fixed(first, tmp_path, monkeypatch):
    store, planted = shutil.copytree(first[0], tmp_path / "store"), first[2]
    again = hunt_again(store, targets=["wrong-fp32"])
    assert (planted.id in [it.id for it in again.findings], planted.id in again.new) == (
        True,
        False,
    )
    monkeypatch.setenv(MENDED, "1")
    mended = hunt_again(store, targets=["wrong-fp32"])
    assert [(it.id, it.fixed_in) for it in mended.fixed] == [(planted.id, *planted.fails_in)]
    assert planted.id not in [it.id for it in mended.findings]


def test_the_command_hunts_in_each_environment_and_says_what_could_not_run(first, tmp_path):
    (tmp_path / "store/hunts").mkdir(parents=True)
    shutil.copy(*first[0].glob("hunts/samples-*"), tmp_path / "store/hunts")
    targets, both = ["xnnpack-fp32", "vulkan-fp32"], {"old": str(OLDER), "new": {}}
    file = write_sweep(tmp_path, [], targets, environments=both)
    options = "--minutes", "0.001", "--seed", "1", "--store", tmp_path / "store", "--json"
    done = opgap_command("hunt", file, *options, OPGAP_VULKAN_RUNTIME=None)
    hunted = {it["target"]: it for it in json.loads(done.stdout)["targets"]}
    assert [hunted[f"xnnpack-fp32@{it}"]["lowerings"] > 0 for it in both] == [True, True]
    assert hunted["xnnpack-fp32@old"]["environment"]["executorch"] == "1.4.1"
    assert "no Vulkan runtime" in hunted["vulkan-fp32@new"]["not_run_reason"]


def test_a_schedule_gives_the_hunt_its_file_and_minutes(tmp_path):
    file = write_sweep(tmp_path, [], ["xnnpack-fp32"])
    nightly = Nightly(str(file), "0 2 * * *", "UTC", hunt_minutes=30)
    deployment = nightly.deployment(open_store(tmp_path / "store"))
    assert (deployment.flow_name, deployment.parameters["minutes"]) == ("opgap-hunt", 30)


@pytest.mark.parametrize(
    "options", [("--minutes", "0"), ("--minutes", "nan"), ("--target", "xnnpak")]
)
def test_bad_options_are_refused_at_once(options, tmp_path):
    done = opgap_command("hunt", *options, cwd=tmp_path)
    assert (done.returncode, done.stderr.startswith("Error: "), [*tmp_path.iterdir()]) == (
        2,
        True,
        [],
    )
