"""The built-in metrics against scikit-learn's, and how sure a figure is."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics

from opgap.configs.metrics import Metric
from opgap.tasks.engine.compare.metrics.built_in import FORMULAS, Answer
from opgap.tasks.engine.compare.metrics.score import Score


def figure(kind, outputs, references=None, labels=None, **more):
    formula, metric = FORMULAS[kind], Metric(kind=kind, k=2)
    triples = zip(
        outputs,
        outputs if references is None else references,
        [None] * len(outputs) if labels is None else labels,
        strict=True,
    )
    tallies = [formula.tally(Answer(a, b, metric, label=label, **more)) for a, b, label in triples]
    width = max(map(len, tallies))
    return formula.figure(np.sum([np.pad(it, (0, width - len(it))) for it in tallies], 0))


@given(st.integers(0, 10**6))
def test_they_agree_with_scikit_learn(seed):
    random = torch.Generator().manual_seed(seed)
    scores, labels = torch.randn(9, 4, generator=random), torch.randint(4, (9,), generator=random)
    assert figure("accuracy", scores, labels=labels) == pytest.approx(
        metrics.accuracy_score(labels, scores.argmax(1))
    )
    assert figure("top_k", scores, labels=labels) == pytest.approx(
        metrics.top_k_accuracy_score(labels, scores, k=2, labels=range(4))
    )
    maps, masks = (
        torch.randn(2, 4, 3, 5, generator=random),
        torch.randint(4, (2, 3, 5), generator=random),
    )
    masks[0, 0] = 255
    known = masks != 255
    expected = metrics.jaccard_score(masks[known], maps.argmax(1)[known], average="macro")
    assert figure("mean_iou", maps, labels=masks) == pytest.approx(expected)
    assert figure("mean_iou", maps.argmax(1), labels=masks) == pytest.approx(expected)


def test_one_score_is_a_threshold_and_padding_does_not_count():
    labels = torch.tensor([0, 1])
    assert figure("accuracy", torch.tensor([[-0.2], [0.3]]), labels=labels) == 1
    assert (
        figure("accuracy", torch.tensor([[0.3], [0.7]]), labels=labels, are_probabilities=True) == 1
    )
    right, mask = torch.eye(3)[None], torch.tensor([True, True, False])
    wrong = right * torch.tensor([1, 1, -1])
    assert figure("cosine", wrong, right, mask=mask) == 1 > figure("cosine", wrong, right)


def test_words_are_compared_without_case_and_punctuation():
    words = "Well, the cat sat.", "WELL THE CAT SAT DOWN"
    assert figure("wer", torch.zeros(1, 1), words=words) == pytest.approx(1 / 5)


def accuracy(count, lost, **limits):
    right, ours = np.ones(count), (np.arange(count) >= lost).astype(float)
    metric = Metric(kind="accuracy", **limits)
    return Score(
        "accuracy",
        metric,
        range(count),
        lambda at: right[at].mean(),
        lambda at: ours[at].mean(),
        True,
    )


@pytest.mark.parametrize(
    ("count", "lost", "holds", "is_open"),
    [(20, 0, True, True), (100, 1, True, True), (5000, 5, True, False), (200, 40, False, False)],
)
def test_few_samples_are_too_few_even_if_no_answer_changed(count, lost, holds, is_open):
    report = accuracy(count, lost, max_drop=0.01).report()
    assert (report.holds, report.too_few_samples) == (holds, is_open)
    assert accuracy(count, lost, min=0.99).holds == holds


def test_a_binary_mask_is_no_one_hot_label():
    mask = torch.tensor([[[1, 1, 1, 0], [1, 0, 0, 0]]])
    scores = mask * 2.0 - 1
    assert figure("mean_iou", scores, labels=mask, is_yes_or_no=True) == 1
    scores[0, 0, 1:] = -1
    assert figure("mean_iou", scores, labels=mask, is_yes_or_no=True) == pytest.approx(
        (2 / 4 + 4 / 6) / 2
    )
