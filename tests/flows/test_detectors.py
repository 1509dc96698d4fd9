"""A detector is judged by its boxes, and any metric by its worst samples."""

import pytest
import torch
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from tests.helpers import stored_values
from tests.models import detecting

HERE = "tests.models.detecting"


@pytest.fixture(scope="module")
def run(sweep):
    boxes = {"postprocess": f"{HERE}:boxes"}
    metrics = {"box_agreement": {"min": 0.9, **boxes}, "map": {"max_drop": 0.03, **boxes}}
    metrics |= {str(it): {"kind": "cosine", "percentile": it} for it in ("worst", 75)}
    common = {"inputs": f"{HERE}:samples", "metrics": metrics}
    models = [{"source": f"{HERE}:{it}", **common} for it in ("joined", "apart")]
    models[1]["min_sqnr_db"] = 90
    models += [{**models[0], "name": "raw", "metrics": {"map": None, "cosine": None}}]
    models[2]["source"] = models[1]["source"]
    worst = {"map": {"percentile": "worst", "iou": 0.85, **boxes}}
    models += [{**models[1], "name": "worst", "metrics": worst}]
    source, each = "tests.models.labelled:classifier", {"top1_agreement": {"percentile": 95}}
    models += [{"source": source, "name": "each", "metrics": each}]
    return sweep(models, ["xnnpack-int8"])


def metrics_of(run, model):
    return {it.name: it for it in run.cell(f"{model}/xnnpack-int8").metrics}


def test_a_detector_that_finds_nothing_has_no_box_in_common(run):
    cell = run.cell("joined/xnnpack-int8")
    lost = {
        name for name, it in metrics_of(run, "joined").items() if it.device < 0.3 * it.reference
    }
    assert (cell.verdict, lost) == ("gap", {"box_agreement", "map"})


def test_boxes_that_hold_speak_for_the_outputs_that_they_are_made_of(run):
    cell = run.cell("apart/xnnpack-int8")
    agreement = metrics_of(run, "apart")["box_agreement"]
    assert (cell.verdict, agreement.device, len(agreement.judges)) == ("pass", 1, 2)


def test_map_is_what_cocos_own_summary_gives(run):
    truth, found, model = COCO(), [], detecting.joined()[0]
    truth.dataset = {"images": [], "annotations": [], "categories": [{"id": 0}, {"id": 1}]}
    for at, (picture, labels) in enumerate(detecting.samples()):
        truth.dataset["images"].append({"id": at})
        for it in labels:
            more = {"id": len(truth.dataset["annotations"]) + 1, "area": 1, "iscrowd": 0}
            truth.dataset["annotations"].append({**it, **more, "image_id": at})
        for x, y, right, low, score, kind in detecting.boxes(model(picture[None]))[0].tolist():
            box = [x, y, right - x, low - y]
            found.append({"image_id": at, "bbox": box, "score": score, "category_id": int(kind)})
    truth.createIndex()
    evaluation = COCOeval(truth, truth.loadRes(found), "bbox")
    for step in (evaluation.evaluate, evaluation.accumulate, evaluation.summarize):
        step()
    assert 0.1 < evaluation.stats[0] < 0.9
    assert metrics_of(run, "apart")["map"].reference == pytest.approx(evaluation.stats[0])


def test_a_percentile_is_among_the_figures_of_single_samples(run):
    cell = run.cell("joined/xnnpack-int8")
    sides = (stored_values(it, "output") for it in (cell.files.float_outputs, cell.files.outputs))
    pairs = (map(torch.tensor, it) for it in zip(*sides, strict=True))
    each = sorted(
        torch.cosine_similarity(*(it.double() for it in pair), -1).mean() for pair in pairs
    )
    figures = {it.name: it.device for it in cell.metrics}
    assert [figures["worst"], figures["75"]] == pytest.approx(
        [float(each[0]), float(each[6])], abs=1e-12
    )


def test_outputs_that_are_no_boxes_ask_for_the_post_processing(run):
    assert "postprocess: file.py:function" in run.cell("raw/xnnpack-int8").error.message


def test_one_picture_that_the_float_model_misses_is_no_fault_of_the_labels(run):
    assert metrics_of(run, "worst")["map"].reference == 0


def test_a_percentile_of_what_is_only_right_or_wrong_is_refused(run):
    assert "only right or wrong" in run.cell("each/xnnpack-int8").error.message
