"""An error says whose it is, and where."""

import pytest

from opgap.artifacts.report.wording import problem_text
from tests.helpers import plug_in
from tests.models import misleading
from tests.planting import PlantedTarget

MODELS = misleading.__name__
LENGTH = {"dims": {"n": [2, 16]}, "shapes": {"x": [1, "n", 4]}}


@pytest.fixture(scope="module")
def failing(sweep):
    models = [f"{MODELS}:{name}" for name in ("masked_by_data", "mismatched", "bag_of_words")]
    run = sweep([*models, {"source": f"{MODELS}:recurrent", **LENGTH}], ["xnnpack-fp32"])
    return {cell.model: cell for cell in run.cells}


@pytest.mark.parametrize(
    ("model", "code"),
    [
        ("masked_by_data", "if len(chosen) > 2:"),
        ("mismatched", "x @ torch.ones(5, 2)"),
        ("recurrent", "self.lstm(x)"),
    ],
)
def test_a_model_that_raises_or_cannot_be_exported_has_its_line_named(failing, model, code):
    error = failing[model].error
    (line,) = (it for it in error.message.splitlines() if it.startswith("At "))
    assert (error.whose, "misleading.py" in line, code in line) == ("model", True, True)


def test_a_missing_kernel_has_a_culprit_and_no_advice_about_a_delegate(failing):
    cell = failing["bag_of_words"]
    assert (cell.error.stage, cell.error.whose) == ("execute", "backend")
    assert [(it.modules, it.cause) for it in cell.culprits] == [(("0",), "crash")]
    assert "embedding_bag" in cell.culprits[0].finding
    assert "delegate" not in cell.error.message + cell.culprits[0].advice


def test_neither_a_full_disk_nor_opgaps_own_crash_is_blamed_on_others(sweep, monkeypatch, tmp_path):
    plug_in(monkeypatch, "planted", PlantedTarget)
    faults = "full_disk", "misuses_opgap"
    targets = [
        {"name": it, "backend": "planted", "fault": it, "modules": ["left"]} for it in faults
    ]
    full, own = sweep(["tests.planting:forked"], targets, store=tmp_path, search_s=600).cells
    assert (full.error.whose, own.error.whose) == ("machine", "opgap")
    assert "The disk is full" in full.error.message
    assert "opgap is at fault" in problem_text(own)
    assert [(cell.culprits, cell.trials) for cell in (full, own)] == [((), ())] * 2


def test_a_gap_stands_if_the_disk_fills_while_its_culprit_is_tried(sweep, monkeypatch, tmp_path):
    plug_in(monkeypatch, "planted", PlantedTarget)
    target = {"backend": "planted", "fault": "full_disk_if_alone", "modules": ["left"]}
    (cell,) = sweep(["tests.planting:forked"], [target], store=tmp_path, search_s=600).cells
    assert (cell.verdict, cell.culprits[0].modules) == ("gap", ("left",))
    assert any("could not be tried alone: The disk is full" in it for it in cell.warnings)
