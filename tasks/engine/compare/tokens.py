"""How far a model's next-token distributions are from the float model's."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from statistics import fmean

import torch

from opgap.configs.precisions import TokenLimits


@dataclass(frozen=True)
class TokenGap:
    """As the mean over some positions."""

    agreement: float
    kl: float
    """In nats, of the float distribution against the other. Infinite for a NaN."""

    def problem(self, limits: TokenLimits) -> str | None:
        if self.kl > limits.max_kl:
            return f"KL {self.kl:.3g} is above the limit of {limits.max_kl:g}"
        if self.agreement < limits.min_top1_agreement:
            return (
                f"top-1 agreement {self.agreement:.0%} is below the limit of"
                f" {limits.min_top1_agreement:.0%}"
            )
        return None


def compare_logits(right: torch.Tensor, wrong: torch.Tensor) -> TokenGap:
    """The vocabulary is the last axis."""
    if right.shape != wrong.shape:
        return TokenGap(0.0, math.inf)
    ours, theirs = (it.double().log_softmax(-1) for it in (right, wrong))
    terms = torch.where(ours == -math.inf, 0.0, ours.exp() * (ours - theirs))
    kl = float(terms.sum(-1).mean().nan_to_num(math.inf, math.inf).clamp(min=0))
    return TokenGap(float((right.argmax(-1) == wrong.argmax(-1)).double().mean()), kl)


def mean_of(gaps: Iterable[TokenGap]) -> TokenGap:
    gaps = [*gaps]
    return TokenGap(fmean(it.agreement for it in gaps), fmean(it.kl for it in gaps))
