"""A model's own metrics decide what its precision may cost."""

from xml.etree import ElementTree

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch

from opgap.artifacts.history.changes import Side, compare_cells
from opgap.artifacts.pages.junit import write_junit
from opgap.artifacts.report.wording import problem_text, verdict_text
from opgap.configs.sweep import Margins
from tests.helpers import stored_values
from tests.models import labelled

COUNT = 202
OWN = "tests.models.labelled:error_rate"


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    file, (x, y) = tmp_path_factory.mktemp("data") / "dev.csv", labelled.data(COUNT)
    rows = (
        f"{labelled.CLASSES[label]},{','.join(map(repr, it))}"
        for it, label in zip(x.tolist(), y, strict=True)
    )
    file.write_text("\n".join([f"Label,{','.join(f'f{at}' for at in range(32))}", *rows]))
    return str(file)


@pytest.fixture(scope="module")
def run(sweep, table):
    def model(name, build, **metrics):
        source = f"tests.models.labelled:{build}"
        return {"name": name, "source": source, "inputs": table, "metrics": metrics}

    every = {"accuracy": {"max_drop": 0.05}, "top2": None, "kl": None, OWN: {"max_rise": 0.05}}
    models = [
        {**model("fine", "classifier", **every), "min_sqnr_db": 80},
        model("outlier", "with_outlier", accuracy={"max_drop": 0.01}),
        model("strict", "classifier", kl={"max": 1e-7}),
        model("faulty", "with_fault", accuracy={"max_drop": 0.05}),
    ]
    return sweep(models, ["xnnpack-int8"], name="metrics")


def test_the_figures_are_those_of_a_plain_loop_and_a_filled_batch_counts_nothing_twice(run):
    cell, (x, y) = run.cell("fine/xnnpack-int8"), labelled.data(COUNT)
    shipped = np.concatenate(stored_values(cell.files.device, "output"))
    rows = pq.read_table(cell.files.device, filters=[("kind", "=", "output")])["sample"].to_numpy()
    shipped = torch.from_numpy(shipped.reshape(-1, 4, 3)[rows.argsort()].reshape(-1, 3)[:COUNT])
    accuracy, _, own, top2 = cell.metrics
    in_float = labelled.classifier()[0](x)
    assert accuracy.reference == pytest.approx(float((in_float.argmax(1) == y).float().mean()))
    assert accuracy.device == pytest.approx(float((shipped.argmax(1) == y).float().mean()))
    assert top2.device == pytest.approx(float((shipped.argmin(1) != y).float().mean()))
    assert (own.name, own.device) == (OWN, pytest.approx(1 - accuracy.device))
    assert accuracy.samples == COUNT
    assert accuracy.interval[0] < accuracy.device < accuracy.interval[1]


def test_metrics_that_hold_excuse_the_decibels(run):
    cell = run.cell("fine/xnnpack-int8")
    assert (cell.verdict, cell.culprits, cell.sqnr_db < cell.limit_db) == ("pass", (), True)
    assert verdict_text(cell).startswith("pass accuracy 0.")


def test_a_metric_that_fails_is_a_gap_with_culprits_whatever_the_decibels(run):
    for name in ("outlier", "strict"):
        cell = run.cell(f"{name}/xnnpack-int8")
        assert (cell.verdict, {it.cause for it in cell.culprits}) == ("gap", {"quantization"})
    assert cell.sqnr_db > cell.limit_db
    assert problem_text(cell).startswith("kl goes from 0 to")


def test_a_backends_fault_is_a_gap_although_the_metric_holds(run):
    cell = run.cell("faulty/xnnpack-int8")
    assert (cell.verdict, cell.metrics[0].holds) == ("gap", True)
    assert [(it.cause, "aten.remainder.Scalar" in it.ops) for it in cell.culprits] == [
        ("backend", True)
    ]


def test_only_a_few_samples_have_tensors_and_the_worst_is_among_them(run):
    cell = run.cell("outlier/xnnpack-int8")
    for file in (cell.files.device, cell.files.reference):
        tapped = {*pq.read_table(file, filters=[("kind", "=", "operator")])["sample"].to_pylist()}
        assert 0 < len(tapped) < 8
    worst, handle = min(cell.calls, key=lambda it: it.sqnr_db).sample, cell.culprits[0].handles[-1]
    sides = (run.tensor(cell.name, handle, sample=worst, side=it) for it in ("device", "reference"))
    assert len({side.shape for side in sides}) == 1
    assert len(stored_values(cell.files.device, "output")) == COUNT


def test_the_flipped_answers_are_listed_by_name(run):
    cell, (x, y) = run.cell("outlier/xnnpack-int8"), labelled.data(COUNT)
    in_float = labelled.with_outlier()[0](x).argmax(1)
    assert len(cell.flips) >= (cell.metrics[0].reference - cell.metrics[0].device) * COUNT > 0
    for flip in cell.flips:
        names = [labelled.CLASSES[it[flip.sample]] for it in (y, in_float)]
        assert ([flip.label, flip.reference], flip.name) == (
            names,
            f"dev.csv, line {flip.sample + 2}",
        )
        assert flip.device != flip.reference


def test_junit_and_the_history_have_them(run, tmp_path):
    write_junit(tmp_path / "junit.xml", run.report, run.report.failing_cells())
    cell, xml = run.cells[0], ElementTree.parse(tmp_path / "junit.xml")
    found = xml.find(f"testsuite/properties/property[@name='{cell.name}:accuracy']")
    assert float(found.get("value")) == cell.metrics[0].device
    lower = cell.metrics[-1].model_copy(update={"device": cell.metrics[-1].device - 0.02})
    later = cell.model_copy(update={"metrics": (cell.metrics[0], lower)})
    change = compare_cells(Side(run._stored, cell), Side(run._stored, later), Margins())
    assert (change.kinds, "top2 " in change.details[0]) == (("worse",), True)


def test_integers_after_an_argmax_are_judged_by_agreement_only_in_low_precision(sweep):
    source = "tests.models.labelled:segmenter"
    models = [source, {"name": "strict", "source": source, "min_agreement": 0.9999}]
    in_float, lenient, _, strict = sweep(models, ["xnnpack-fp32", "xnnpack-int8"]).cells
    assert (in_float.verdict, in_float.outputs[0].agreement) == ("pass", None)
    assert (lenient.verdict, 0.97 < lenient.outputs[0].agreement < 1) == ("pass", True)
    assert (strict.verdict, strict.culprits[0].cause) == ("gap", "quantization")


def test_what_cannot_be_measured_fails_at_export_and_says_what_to_do(sweep, table, tmp_path):
    x, y = labelled.data(8)
    np.savez(tmp_path / "from_one.npz", x=x, labels=y + 1)
    np.save(tmp_path / "bare.npy", x)
    cases = {
        "classes are 0 to 2": {"inputs": str(tmp_path / "from_one.npz"), "metrics": "accuracy"},
        "needs labels": {"inputs": str(tmp_path / "bare.npy"), "metrics": "accuracy"},
        "no class 'cat'": {
            "inputs": table,
            "metrics": "accuracy",
            "classes": ["ant", "bee", "cow"],
        },
        "raised RuntimeError": {"inputs": table, "metrics": "tests.models.labelled:broken_metric"},
    }
    source = "tests.models.labelled:classifier"
    models = [{"name": str(at), "source": source, **it} for at, it in enumerate(cases.values())]
    for words, cell in zip(cases, sweep(models, ["portable-fp32"]).cells, strict=True):
        assert (cell.error.stage, words in cell.error.message) == ("export", True), (
            cell.error.message
        )
        assert "Traceback" not in cell.error.message


def test_labels_that_count_from_one_and_several_labels_at_once(sweep, tmp_path):
    x, _ = labelled.data(8)
    scores = labelled.classifier()[0](x).detach()
    np.savez(tmp_path / "from_one.npz", x=x, y=scores.argmax(1) + 1)
    np.savez(tmp_path / "several.npz", x=x, y=scores > 0)
    model = {"source": "tests.models.labelled:classifier", "metrics": "accuracy"}
    models = [
        {**model, "name": "one", "inputs": str(tmp_path / "from_one.npz"), "classes": [1, 2, 3]},
        {**model, "name": "several", "inputs": str(tmp_path / "several.npz")},
    ]
    assert [it.metrics[0].reference for it in sweep(models, ["portable-fp32"]).cells] == [1, 1]


@pytest.mark.system
def test_perplexity_leaves_out_padding_and_equals_transformers_loss(sweep, tmp_path):
    import transformers

    from tests.models import language

    folder, lines = language.save_llama(tmp_path), ["a b c d e f g", "z y x"]
    (tmp_path / "text.txt").write_text("\n".join(lines))
    text = {"source": f"hf:{folder}", "inputs": str(tmp_path / "text.txt"), "metrics": "perplexity"}
    (scores,) = sweep([text], ["portable-fp32"]).cells
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    ids = [torch.tensor([[language.WORDS.index(it) for it in line.split()]]) for line in lines]
    loss = sum(model(it, labels=it).loss.item() * (it.numel() - 1) for it in ids) / 8
    assert scores.metrics[0].reference == pytest.approx(np.exp(loss), rel=1e-4)
