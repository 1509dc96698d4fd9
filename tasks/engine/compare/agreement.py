"""How far integers that floats decide agree with the float model's: in all, and class by class."""

from collections import Counter
from dataclasses import dataclass, field

import torch
from scipy.special import bdtrc

from opgap.artifacts.facts import Decision
from opgap.tasks.engine.compare.parts import Place

_FEWEST_LOST, _LEAST_KEPT = 3, 0.5
_CHANCE, _FEW_CHANNELS = 0.01, 4


@dataclass
class Agreement:
    """Of one output. It is shown every call."""

    decision: Decision
    same: int = 0
    total: int = 0
    _in_float: Counter[int] = field(default_factory=Counter)
    _flips: dict[Place, Counter[tuple[int, int, bool | None]]] = field(default_factory=dict)
    """By the float model's class, the device's, and whether the float model was sure."""

    @property
    def share(self) -> float:
        return self.same / self.total if self.total else 1.0

    def add(
        self, place: Place, right: torch.Tensor, wrong: torch.Tensor, is_sure: torch.Tensor | None
    ) -> None:
        same, total = _agreeing(self.decision, right, wrong)
        self.same, self.total = self.same + same, self.total + total
        if self.decision.unordered_axis is not None:
            return
        if self.decision.is_yes_or_no:
            right, wrong = map(_by_channel, (right, wrong))
        classes, counts = right.long().unique(return_counts=True)
        self._in_float.update(dict(zip(classes.tolist(), counts.tolist(), strict=True)))
        if (flipped := (right != wrong).flatten()).any():
            sure = [None] * int(flipped.sum()) if is_sure is None else is_sure[flipped].tolist()
            sides = (it.flatten()[flipped].tolist() for it in (right, wrong))
            self._flips[place] = Counter(zip(*sides, sure, strict=True))

    def lost_class(self, least: float) -> tuple[str, set[Place]] | None:
        """A rare one counts for little in the share. With the calls in which it is wrong."""
        if not (self._flips and least):
            return None
        lost, surely, doubtful, gained = (Counter[int]() for _ in range(4))
        for flips in self._flips.values():
            for (right, wrong, is_sure), count in flips.items():
                lost[right] += count
                surely[right] += count * bool(is_sure)
                doubtful[right] += count * (is_sure is None)
                gained[wrong] += count * bool(is_sure)
        (usual, _), *others = self._in_float.most_common()
        copies = self.decision.copies
        foreground = sum(count for _, count in others) // copies
        is_wiped_out = all(lost[it] == count for it, count in others) and (
            foreground >= _FEWEST_LOST or any(surely[it] for it, _ in others)
        )
        for name in sorted({*lost, *gained}, key=lambda it: -lost[it] - gained[it]):
            count, kept = self._in_float[name], self._in_float[name] - lost[name]
            # Where no scores tell a near tie from a loss, the flips must be too many for chance.
            chance = bdtrc(lost[name] // copies - 1, count // copies, 1 - least)
            is_rare = chance * len(self._in_float) < _CHANCE
            wrongs = surely[name] + gained[name] + doubtful[name] * is_rare
            is_many = wrongs >= _FEWEST_LOST * copies
            is_lost = is_many and kept < min(least, _LEAST_KEPT) * (kept + wrongs)
            if is_lost or (is_wiped_out and name != usual and lost[name]):
                problem = (
                    f"{self._named(name)} has {count:,} element(s) in float. The device keeps"
                    f" {kept:,} of them" + f", and adds {gained[name]:,}" * bool(gained[name])
                )
                calls = self._flips.items()
                return problem, {at for at, own in calls if any(name in it[:2] for it in own)}
        return None

    def _named(self, name: int) -> str:
        if not self.decision.is_yes_or_no:
            return f"class {name}"
        return f"channel {name - 1} of the mask" if name else "what the mask leaves unset"


def _by_channel(mask: torch.Tensor) -> torch.Tensor:
    """0 where it is unset, and else its channel from 1. A lone picture has only one channel."""
    last = mask.dim() - 1
    axis = min((1, last), key=mask.size) if last > 0 else None
    if axis is None or (last == 2 and _FEW_CHANNELS * mask.size(axis) > max(mask.shape[1:])):
        return mask.bool().long()
    return mask.bool() * torch.arange(1, mask.size(axis) + 1).reshape(-1, *[1] * (last - axis))


def sure_choices(
    scores: torch.Tensor, chosen: torch.Tensor, limit_db: float
) -> torch.Tensor | None:
    """For each element of an argmax, whether noise within the limit could not have flipped it."""
    for axis in range(scores.dim()):
        if scores.shape[axis] > 1 and scores.numel() == scores.shape[axis] * chosen.numel():
            rows = scores.float().movedim(axis, -1).reshape(chosen.numel(), -1)
            if torch.equal(rows.argmax(1), chosen.flatten().long()):
                best, second = rows.topk(2).values.T
                size = rows.nan_to_num(0, 0, 0).square().mean().sqrt()
                return torch.gt(best - second, size * 10 ** (-limit_db / 20))
    return None


def _agreeing(decision: Decision, right: torch.Tensor, wrong: torch.Tensor) -> tuple[int, int]:
    if right.dtype is torch.bool:
        # Of a sparse mask, a device that sets nothing would get nearly all right.
        return int((right & wrong.bool()).sum()), int((right | wrong.bool()).sum())
    if decision.unordered_axis is None or not right.numel():
        return int((right == wrong).sum()), right.numel()
    right, wrong = (it.movedim(decision.unordered_axis, -1) for it in (right, wrong))
    rows = zip(*(it.reshape(-1, right.shape[-1]) for it in (right, wrong)), strict=True)
    return sum(int(torch.isin(*pair).sum()) for pair in rows), right.numel()
