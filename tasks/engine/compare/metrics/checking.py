"""Tries a model's metrics and labels on the float model, before any target is judged by them."""

import contextlib
import math
from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.special import bdtrc, betaincinv

from opgap.artifacts.files import EAGER_OUTPUTS, SCORERS
from opgap.artifacts.report.wording import listed
from opgap.configs.metrics import Metric
from opgap.tasks.engine.compare.metrics.labels import Scorers
from opgap.tasks.engine.compare.metrics.scorer import Scorer, scored_outputs, scored_samples
from opgap.tasks.engine.model.errors import InputError, ModelError
from opgap.tasks.graphs.samples import ModelData

Confusion = Counter[tuple[int, int]]
"""How often the float model gives each class for each label."""
_FEWEST_ITEMS, _GOOD_ENOUGH = 5, 0.75
_SURE, _VERY_SURE = 0.025, 0.001
_MOST_CLASSES = 2000
_NO_PRECISION = 0.005
_NO_BOXES = "no sample has a box. Give real pictures, and check the post-processing's threshold."
_MISSED = (
    "the float model finds none of the labels' boxes. They have to be in the pixels and the classes"
    " that the post-processing returns. COCO's category ids have gaps, and most models' do not."
)


def check_metrics(model: ModelData, metrics: Mapping[str, Metric]) -> None:
    """Raises what they would on every target, and refuses labels that do not fit the model."""
    assert model.scoring is not None
    over_all = {name: it.model_copy(update={"percentile": None}) for name, it in metrics.items()}
    scorer = _score_float_model(model, over_all)
    for score in scorer.scores():
        if score.is_proportion and metrics[score.name].percentile:
            raise ModelError(
                f"{score.name}: each sample is only right or wrong, so a 'percentile' says nothing."
                " Leave it out."
            )
        if score.metric.reads_boxes and not score.reference > _NO_PRECISION:
            raise ModelError(
                f"{score.name}: {_NO_BOXES if math.isnan(score.reference) else _MISSED}"
            )
        if math.isnan(score.reference):
            raise ModelError(f"{score.name} is NaN for the float model. Check the labels.")
    for confusions in scorer.confusions.values():
        _require_fitting_labels(confusions, Scorers.read(model.scoring(SCORERS)))


def float_accuracy(model: ModelData, like: Metric) -> float:
    """With the output and the axis of another metric. Below 0 if the labels cannot be used."""
    metric = Metric(kind="accuracy", output=like.output, axis=like.axis)
    with contextlib.suppress(ModelError):
        return next(_score_float_model(model, {"accuracy": metric}).scores()).reference
    return -1.0


def _score_float_model(model: ModelData, metrics: Mapping[str, Metric]) -> Scorer:
    with (
        model.read(EAGER_OUTPUTS) as eager,
        Scorer(model, metrics, notes_confusions=True) as scorer,
    ):
        for sample in scored_samples(model.facts):
            outputs = scored_outputs(model, eager, sample)
            scorer.add(sample, outputs, outputs)
    return scorer


def _require_fitting_labels(by_item: Sequence[Confusion], stored: Scorers) -> None:
    total = _added(by_item)
    if len(by_item) < _FEWEST_ITEMS or not total:
        return
    accuracy, chance, count = _accuracy(total, {}), _chance(total), len(by_item)
    hits = round(accuracy * count)
    at_most = betaincinv(hits + 1, count - hits, 1 - _SURE) if hits < count else 1.0
    is_better = bdtrc(hits - 1, count, chance) < _SURE
    is_at_chance = not is_better and at_most < (1 + chance) / 2 and accuracy < _GOOD_ENOUGH
    order = _best_order(total)
    is_reordered = _other_order_holds(by_item)
    if not (is_at_chance or is_reordered):
        return
    said = f"The labels do not fit the model: in float it gets {accuracy:.0%} of them right"
    said += f", and guessing would get {chance:.0%}." if is_at_chance else "."
    if is_reordered or _accuracy(total, order) >= _GOOD_ENOUGH:
        raise InputError(f"{said} {_reordering(order, _accuracy(total, order), stored)}")
    numbering = "opgap numbered their names in sorted order. " * stored.are_classes_guessed
    raise InputError(
        f"{said} {numbering}List the labels in 'classes', in the order of the model's outputs. If"
        " that order is right, check the model's weights and how its inputs are prepared."
    )


def _reordering(order: Mapping[int, int], accuracy: float, stored: Scorers) -> str:
    names = dict(enumerate(stored.classes))
    by_output = {output: names.get(label, str(label)) for label, output in order.items()}
    shifts = {label - output for label, output in order.items()}
    if shifts == {1} and not names:
        cause, by_output = "They seem to count from 1", {**by_output, len(order): "..."}
    else:
        cause = "Its classes seem to be in another order"
    classes = listed([by_output.get(it, "?") for it in range(max(by_output) + 1)], ", ", 12)
    return (
        f"{cause}, which would give {accuracy:.0%}. List them in the order of the outputs, as in"
        f" 'classes: [{classes}]'."
    )


def _other_order_holds(by_item: Sequence[Confusion]) -> bool:
    """Any order that is fitted to some items gains on those, so it is tried on the others."""
    drawn = [by_item[at] for at in np.random.default_rng(0).permutation(len(by_item))]
    gains = []
    for fitted, others in ((drawn[::2], drawn[1::2]), (drawn[1::2], drawn[::2])):
        order = _best_order(_added(fitted))
        gains += [_accuracy(it, order) - _accuracy(it, {}) for it in others if it]
    better, worse = sum(it > 0 for it in gains), sum(it < 0 for it in gains)
    return better > 4 * worse and bool(bdtrc(better - 1, better + worse, 0.5) < _VERY_SURE)


def _best_order(confusion: Confusion) -> dict[int, int]:
    """The output that each label goes with best, with no two labels on one output."""
    labels, outputs = (sorted({pair[side] for pair in confusion}) for side in (0, 1))
    if not labels or len(labels) > _MOST_CLASSES:
        return {}
    outputs = sorted({*outputs, *labels})
    rows, columns = ({it: at for at, it in enumerate(each)} for each in (labels, outputs))
    # A label stays where it is unless it gains by a move.
    counts = 0.5 * np.equal.outer(labels, outputs)
    for (label, output), count in confusion.items():
        counts[rows[label], columns[output]] += count
    pairs = zip(*linear_sum_assignment(counts, maximize=True), strict=True)
    return {labels[row]: outputs[column] for row, column in pairs}


def _added(confusions: Sequence[Confusion]) -> Confusion:
    total = Confusion()
    for confusion in confusions:
        total.update(confusion)
    return total


def _accuracy(confusion: Confusion, order: Mapping[int, int]) -> float:
    hits = (count for (label, it), count in confusion.items() if order.get(label, label) == it)
    return sum(hits) / confusion.total()


def _chance(confusion: Confusion) -> float:
    """Of the model's own answers dealt out at random, or of any class if that gets fewer right."""
    labels, outputs = Counter[int](), Counter[int]()
    for (label, output), count in confusion.items():
        labels[label] += count
        outputs[output] += count
    dealt = sum(count * outputs[it] for it, count in labels.items()) / confusion.total() ** 2
    return min(dealt, 1 / len({*labels, *outputs}))
