"""The built-in metrics. Each tallies one item, and makes its figure from the sum of the tallies."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import torch
from torch.nn import functional

from opgap.configs.metrics import Metric
from opgap.tasks.engine.compare.tokens import compare_logits

Tally = npt.NDArray[np.float64]
_IGNORED_LABELS = (-100, -1, 255)


class Unfit(Exception):
    """A metric does not suit the model's outputs or the labels."""


@dataclass(frozen=True)
class Answer:
    """What a model gave for one item, and what that is compared with. None has a batch axis."""

    output: torch.Tensor
    reference: torch.Tensor
    """The float model's."""
    metric: Metric
    are_probabilities: bool = False
    label: torch.Tensor | None = None
    is_yes_or_no: bool = False
    """Each score answers a question of its own."""
    mask: torch.Tensor | None = None
    """Which tokens are no padding."""
    next_tokens: torch.Tensor | None = None
    words: tuple[str, str] = ("", "")
    """What it said, and what it should have."""

    def vectors(self, tensor: torch.Tensor) -> torch.Tensor:
        """A row for each position: the scores of the classes, or an embedding."""
        tensor = torch.atleast_1d(tensor).double()
        axis = self.metric.axis or (1 if tensor.dim() > 2 else -1)
        if not -tensor.dim() <= axis <= tensor.dim():
            raise Unfit(f"the output has no axis {axis}")
        return self.unpadded(tensor.movedim(axis - (axis > 0), -1).unsqueeze(0).flatten(0, -2))

    def logits(self, tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.is_floating_point():
            raise Unfit("it needs scores, and the output holds integers. Choose another 'output'")
        scores = self.vectors(tensor)
        scores = scores.reshape(-1, 1) if self.is_yes_or_no else scores
        if scores.shape[1] == 1:
            scores = torch.cat([1 - scores if self.are_probabilities else 0 * scores, scores], 1)
        return scores.clamp(min=1e-12).log() if self.are_probabilities else scores

    def classes(self, tensor: torch.Tensor) -> torch.Tensor:
        """At each position, the one that it chose."""
        if tensor.is_floating_point():
            return self.logits(tensor).argmax(1)
        return self.unpadded(tensor.long().flatten())

    def unpadded(self, rows: torch.Tensor) -> torch.Tensor:
        is_tokens = self.mask is not None and len(self.mask) == len(rows) and self.output.dim() > 0
        return rows[self.mask] if is_tokens else rows

    def truth(self) -> tuple[torch.Tensor, torch.Tensor]:
        """The right class at each position, or else the float model's, and where that counts."""
        theirs = self.classes(self.reference)
        if self.label is None:
            return theirs, torch.ones_like(theirs, dtype=torch.bool)
        count = self.logits(self.reference).shape[1] if self.reference.is_floating_point() else 0
        label = self.label
        if count and label.numel() == self.reference.numel():
            each = self.vectors(label.reshape(self.reference.shape))
            label = each.flatten() if each.numel() == len(theirs) else each.argmax(1)
        label = label.flatten() if label.numel() == len(theirs) else self.unpadded(label.flatten())
        label = label.long() if label.dtype is torch.bool else label
        if len(label) != len(theirs):
            raise Unfit(f"the label has {len(label)} value(s), and the output {len(theirs)}")
        is_known = (label >= 0) & (label < (count or math.inf)) & (label == label.long())
        # Among pixels or tokens, these mark the ones that have no label.
        is_ignored = torch.isin(label, torch.tensor(_IGNORED_LABELS)) & (len(label) > 1)
        if (wrong := label[~is_known & ~is_ignored]).numel():
            known = f"0 to {count - 1}" if count else "whole numbers from 0"
            raise Unfit(
                f"its label is {wrong[0].item():g}, and the model's classes are {known}. Number"
                " them so, or list the labels in 'classes' in the order of the outputs"
            )
        return label.long(), is_known if count else is_known & ~is_ignored


def _accuracy(answer: Answer) -> Sequence[float]:
    label, counts = answer.truth()
    return float((answer.classes(answer.output) == label)[counts].sum()), float(counts.sum())


def _top_k(answer: Answer) -> Sequence[float]:
    (label, counts), scores = answer.truth(), answer.logits(answer.output)
    best = scores.topk(min(answer.metric.k, scores.shape[1])).indices
    return float((best == label[:, None]).any(1)[counts].sum()), float(counts.sum())


def _agreement(answer: Answer) -> Sequence[float]:
    is_same = answer.classes(answer.output) == answer.classes(answer.reference)
    return float(is_same.sum()), len(is_same)


def _kl(answer: Answer) -> Sequence[float]:
    right, wrong = answer.logits(answer.reference), answer.logits(answer.output)
    return compare_logits(right, wrong).kl * len(right), len(right)


def _cosine(answer: Answer) -> Sequence[float]:
    right, wrong = answer.vectors(answer.reference), answer.vectors(answer.output)
    each = functional.cosine_similarity(right, wrong)
    return float(each.sum()), len(each)


def _perplexity(answer: Answer) -> Sequence[float]:
    scores, tokens = answer.logits(answer.output), answer.next_tokens
    if tokens is None or answer.output.dim() < 2 or int(tokens.max()) >= scores.shape[1]:
        raise Unfit("it needs token ids as the input, and logits of the next token as the output")
    scores = scores[: len(tokens)]
    return float(functional.cross_entropy(scores, tokens, reduction="sum")), len(tokens)


def _overlaps(answer: Answer) -> Sequence[float]:
    """For each class in turn, its intersection and its union."""
    label, counts = answer.truth()
    label, chosen = label[counts], answer.classes(answer.output)[counts].clamp(min=0)
    size = int(torch.cat([label, chosen, label.new_zeros(1)]).max()) + 1
    both, *each = (it.bincount(minlength=size) for it in (label[label == chosen], label, chosen))
    return torch.stack([both, each[0] + each[1] - both], 1).flatten().tolist()


def _word_errors(answer: Answer) -> Sequence[float]:
    import jiwer

    steps = [jiwer.ToLowerCase(), jiwer.RemovePunctuation(), jiwer.ReduceToListOfListOfWords()]
    said, right = (" ".join(it.split()) for it in answer.words)
    found = jiwer.process_words(right, said, jiwer.Compose(steps), jiwer.Compose(steps))
    missed = found.substitutions + found.deletions
    return missed + found.insertions, missed + found.hits


def _ratio(total: Tally) -> float:
    return float(total[0] / total[1]) if total[1] else math.nan


def _mean_iou(total: Tally) -> float:
    both, either = total.reshape(-1, 2).T
    return float(np.mean(both[either > 0] / either[either > 0])) if either.any() else math.nan


class Formula(NamedTuple):
    tally: Callable[[Answer], Sequence[Any]]
    figure: Callable[[Tally], float] = _ratio
    chooses_class: bool = False


FORMULAS = {
    "accuracy": Formula(_accuracy, chooses_class=True),
    "top_k": Formula(_top_k, chooses_class=True),
    "top1_agreement": Formula(_agreement, chooses_class=True),
    "mean_iou": Formula(_overlaps, _mean_iou),
    "cosine": Formula(_cosine),
    "perplexity": Formula(_perplexity, lambda total: math.exp(min(_ratio(total), 700))),
    "kl": Formula(_kl),
    "wer": Formula(_word_errors),
}
