"""A detector's metrics, on the boxes that the user's own post-processing makes of its outputs."""

import contextlib
import copy
import functools
import io
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from opgap.configs.metrics import Metric
from opgap.tasks.engine.model.boxes import found_boxes
from opgap.tasks.engine.model.errors import ModelError

_SAME_BOX_IOU, _MOST_BOXES = 0.5, 100
_FORMS = (
    "rows of x1, y1, x2, y2, score and class, or (boxes, scores, labels), or a dict with those keys"
)


class Detection:
    """Side 0 is the float model, and side 1 the device."""

    def __init__(self, name: str, metric: Metric, postprocess: Callable[[Any], Any] | None) -> None:
        self._name, self._metric, self._postprocess = name, metric, postprocess
        self._found: tuple[list[torch.Tensor], ...] = [], []
        self._true: list[torch.Tensor] = []

    def add(self, right: Sequence[torch.Tensor], wrong: Sequence[torch.Tensor], label: Any) -> None:
        """One picture's. Without a label, the float model's boxes are the true ones."""
        try:
            theirs = self._boxes(right, right)
        except Exception as error:
            if self._postprocess is None:
                said = (
                    f"the outputs aren't boxes ({error}). Give it 'postprocess: file.py:function'"
                )
            else:
                said = f"its 'postprocess' gives {type(error).__name__}: {error}. Write a function"
            raise ModelError(
                f"{self._name}: {said}, which takes one picture's outputs and returns {_FORMS}."
            ) from error
        # It has worked on the float model's outputs, so the device's are at fault.
        ours = theirs[:0]
        with contextlib.suppress(Exception):
            ours = self._boxes(wrong, right)
        self._found[0].append(theirs)
        self._found[1].append(ours)
        as_true = theirs.index_fill(1, torch.tensor(4), 0)
        self._true.append(as_true if label is None else label.reshape(-1, 6).double())

    def figure(self, side: int, items: Any) -> float:
        if self._metric.kind == "map":
            return _mean_precision(self._evaluations[side], items)
        matched, boxes = self._matches[side, items].sum(0)
        return float(2 * matched / boxes) if boxes else math.nan

    def _boxes(self, outputs: Sequence[torch.Tensor], like: Sequence[torch.Tensor]) -> torch.Tensor:
        # Copies, since Ultralytics' suppression writes to what it is given.
        batch = [it.to(own.dtype, copy=True)[None] for it, own in zip(outputs, like, strict=True)]
        given = batch[0] if len(batch) == 1 else tuple(batch)
        rows = found_boxes(self._postprocess(given) if self._postprocess else given).rows
        # A program with a fixed number of boxes fills it up with a score of zero.
        return rows[rows.isfinite().all(1) & (rows[:, 4] != 0)]

    @functools.cached_property
    def _matches(self) -> Any:
        """For each side and picture, its pairs with the float model's boxes, and all boxes."""
        least = self._metric.iou or _SAME_BOX_IOU
        pairs = [[*zip(self._found[0], side, strict=True)] for side in self._found]
        return np.array([[(_pairs(*it, least), sum(map(len, it))) for it in own] for own in pairs])

    @functools.cached_property
    def _evaluations(self) -> list[Any]:
        return [_evaluated(self._true, side, self._metric.iou) for side in self._found]


def _pairs(right: torch.Tensor, wrong: torch.Tensor, least_iou: float) -> int:
    from pycocotools import mask
    from scipy.optimize import linear_sum_assignment

    if not (len(right) and len(wrong)):
        return 0
    overlaps = mask.iou(_sized(right), _sized(wrong), [0] * len(wrong))
    # A box without an area overlaps nothing, not even itself.
    is_same = (overlaps >= least_iou) | (right[:, None, :4] == wrong[:, :4]).all(-1).numpy()
    is_same &= (right[:, None, 5] == wrong[:, 5]).numpy()
    return int(is_same[linear_sum_assignment(is_same, maximize=True)].sum())


def _sized(rows: torch.Tensor) -> Any:
    """As COCO has them: a corner, the width and the height."""
    return torch.cat([rows[:, :2], rows[:, 2:4] - rows[:, :2]], 1).numpy()


def _evaluated(
    true: Sequence[torch.Tensor], found: Sequence[torch.Tensor], iou: float | None
) -> Any:
    """With each picture's boxes matched, which no resampling changes."""
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    def data_set(pictures: Sequence[torch.Tensor], fifth: str) -> Any:
        made, classes = COCO(), {int(it) for rows in true for it in rows[:, 5]}
        boxes = (
            {"image_id": at, "bbox": box, "area": 1, "category_id": int(row[5]), fifth: row[4]}
            for at, rows in enumerate(pictures)
            for box, row in zip(_sized(rows).tolist(), rows.tolist(), strict=True)
        )
        made.dataset = {
            "images": [{"id": at} for at in range(len(pictures))],
            "categories": [{"id": it} for it in classes],
            "annotations": [{"id": at, **it} for at, it in enumerate(boxes, 1)],
        }
        made.createIndex()
        return made

    with contextlib.redirect_stdout(io.StringIO()):
        evaluation = COCOeval(data_set(true, "iscrowd"), data_set(found, "score"), "bbox")
        settings = evaluation.params
        settings.areaRng, settings.maxDets = settings.areaRng[:1], [_MOST_BOXES]
        settings.iouThrs = np.array([iou]) if iou else settings.iouThrs
        evaluation.evaluate()
    return evaluation


def _mean_precision(evaluation: Any, items: Any) -> float:
    drawn, count = copy.copy(evaluation), len(evaluation.params.imgIds)
    starts = range(0, len(evaluation.evalImgs), count)
    drawn.evalImgs = [evaluation.evalImgs[start + at] for start in starts for at in items]
    drawn.params = copy.copy(evaluation.params)
    drawn.params.imgIds = [*range(len(items))]
    vars(drawn)["_paramsEval"] = drawn.params
    with contextlib.redirect_stdout(io.StringIO()):
        drawn.accumulate()
    known = drawn.eval["precision"][drawn.eval["precision"] >= 0]
    return float(known.mean()) if known.size else math.nan
