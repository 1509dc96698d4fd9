"""What a second run reuses, and what it must not."""

import os
from pathlib import Path

import numpy as np
import pytest

from tests.helpers import rerun

MODEL = """\
import torch
def build():
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Tanh())
    model[0].bias.data.fill_(0.1)
    return model.eval(), (torch.zeros(1, 4),)
"""
REUSED = ["ran", "cached", "cached", "cached", "ran", "ran"]
REBUILT = ["ran"] * 6


@pytest.fixture(scope="module")
def stages(sweep, tmp_path_factory):
    folder = tmp_path_factory.mktemp("caching")

    def run(code=MODEL, value=1.0, name="first", target="portable-fp32"):
        (folder / "model.py").write_text(code)
        np.save(folder / "x.npy", np.full((1, 4), value))
        for file in ("model.py", "x.npy"):
            os.utime(folder / file, (0, 0))
        model = {"name": name, "source": f"{folder}/model.py:build", "inputs": f"{folder}/x.npy"}
        (run.cell,) = sweep([model], [target], store=folder / "store").cells
        assert run.cell.verdict == "pass"
        return list(run.cell.stages.values())

    assert run() == REBUILT
    return run


def test_the_same_content_is_reused_under_any_name_and_limit(stages):
    assert stages(name="renamed", target={"backend": "portable", "min_sqnr_db": 61}) == REUSED


@pytest.mark.parametrize(
    "change",
    [
        {"code": MODEL.replace("0.1", "0.2")},
        {"code": MODEL.replace("Tanh", "ReLU")},
        {"value": 2.0},
    ],
    ids=["weights", "code", "inputs"],
)
def test_a_change_is_seen_even_with_the_same_file_size_and_time(stages, change):
    assert stages(**change) == REBUILT


def test_other_options_share_the_handles_only(stages):
    assert stages(target={"backend": "portable", "initialize_buffers": True}) == [
        "ran",
        "cached",
        *REBUILT[2:],
    ]


def test_another_library_version_rebuilds_everything(stages, tmp_path):
    (tmp_path / "torchao-99.dist-info").mkdir()
    (tmp_path / "torchao-99.dist-info/METADATA").write_text("Name: torchao\nVersion: 99\n")
    upgraded = MODEL.replace(
        "import torch", f"import torch, sys; sys.path.insert(0, {str(tmp_path)!r})"
    )
    assert stages(code=upgraded) == REBUILT
    assert stages.cell.fingerprint.versions["torchao"] == "99"


@pytest.mark.parametrize("field", ["inputs", "reference", "plan", "device", "gaps"])
def test_a_damaged_table_is_built_again_by_a_run_and_by_a_rerun(stages, field):
    stages()
    file = Path(getattr(stages.cell.files, field))
    whole = file.read_bytes()
    for repeat in (stages, lambda: rerun(file.parents[2])):
        file.write_bytes(whole[:20] + bytes([whole[20] ^ 1]) + whole[21:])
        repeat()
        assert file.read_bytes() == whole


def test_a_damaged_program_is_built_again(stages):
    stages()
    program = Path(stages.cell.files.program)
    program.write_bytes(program.read_bytes()[:-1] + b"\xff")
    assert stages() == ["ran", "cached", "cached", "ran", "ran", "ran"]


def test_an_explanation_is_reused_until_the_limit_or_the_users_metric_changes(sweep, tmp_path):
    def run(score, limit_db=20):
        (tmp_path / "own.py").write_text(f"def score(outputs, labels):\n    return {score}\n")
        metrics = {f"{tmp_path}/own.py:score": None}
        model = {"source": "tests.models.cases:healthy", "metrics": metrics}
        target = {"backend": "xnnpack", "precision": "int8", "min_sqnr_db": limit_db}
        (cell,) = sweep([model], [target]).cells
        return cell.verdict, cell.metrics[0].device, Path(cell.files.gaps).stat().st_ino

    first = run(1.0)
    assert (first[:2], run(1.0)) == (("pass", 1.0), first)
    assert (run(0.25)[:2], run(1.0, limit_db=100)[:2]) == (("pass", 0.25), ("gap", 1.0))
