"""Rounds weights one column at a time, and makes up for each error in the others, as GPTQ does.

torchao's GPTQ writes only formats for CUDA, and has no search for the scales.
"""

from typing import Any, NamedTuple

import torch

# Far more than is usual, and by column. Calibration is small here, and outliers rule the mean.
DAMPING, _LEAST_DAMPING = 0.3, 1e-4
_BLOCK = 64
_CLIPPINGS = (1.1, 1.05, 1.0, 0.95, 0.9, 0.85, 0.8, 0.72)
_ROWS_AT_ONCE = 2048


class Compensation(NamedTuple):
    """For a batch of matrices that have their own inputs."""

    order: torch.Tensor
    """The columns, the weightiest first."""
    shares: torch.Tensor
    """In that order, how much of each column's error every later one takes."""
    weights: torch.Tensor
    """In the columns' own order, what an error costs once it has been made up for."""

    @classmethod
    def of(cls, products: torch.Tensor, damping: float = DAMPING) -> "Compensation":
        diagonal = products.diagonal(dim1=1, dim2=2).double()
        mean = diagonal.mean(1, keepdim=True).clamp(min=1e-30)
        damped = (products + torch.diag_embed(diagonal * damping + mean * _LEAST_DAMPING)) / mean[
            ..., None
        ]
        order = diagonal.argsort(dim=1, descending=True, stable=True)
        backwards = order.flip(1)
        damped = damped.take_along_dim(backwards[:, :, None], 1).take_along_dim(
            backwards[:, None], 2
        )
        # The factor of the inverse is the inverse of the factor, taken from the last column up.
        lower, has_failed = torch.linalg.cholesky_ex(damped)
        identity = torch.eye(lower.shape[1]).expand_as(lower)
        # As after an overflow. Those weights are then rounded to the nearest.
        lower = identity.where(has_failed[:, None, None] > 0, lower.float())
        upper = torch.linalg.solve_triangular(lower, identity, upper=False).flip(1, 2)
        own = upper.diagonal(dim1=1, dim2=2)
        return cls(order, upper / own[..., None], own.pow(-2).take_along_dim(order.argsort(1), 1))

    def rounded(
        self, weight: torch.Tensor, scales: torch.Tensor, low: torch.Tensor, high: torch.Tensor
    ) -> torch.Tensor:
        """The integers, within their bounds. All broadcast to (batch, rows, columns)."""
        order = self.order[:, None]

        def by_column(it: torch.Tensor) -> Any:
            if not it.dim():
                return [it.item()] * weight.shape[2]
            return it.expand_as(weight).take_along_dim(order, 2).permute(2, 0, 1).contiguous()

        left, steps, lows, highs = map(by_column, (weight, scales, low, high))
        made, shares = torch.empty_like(left), self.shares.permute(1, 2, 0)[..., None]
        for start in range(0, len(left), _BLOCK):
            end = min(start + _BLOCK, len(left))
            for at in range(start, end):
                torch.div(left[at], steps[at], out=made[at]).round_().clamp_(lows[at], highs[at])
                error = left[at].sub_(made[at] * steps[at])
                left[at + 1 : end].addcmul_(shares[at, at + 1 : end], error, value=-1)
            errors, rest = left[start:end].transpose(0, 1), left[end:].transpose(0, 1)
            rest.baddbmm_(self.shares[:, start:end, end:].mT, errors, alpha=-1)
        return made.permute(1, 2, 0).take_along_dim(order.argsort(2), 2)


def best_scales(weight: torch.Tensor, costs: torch.Tensor, bits: int, group: int) -> torch.Tensor:
    """One for each group of each row, with the least squared error by the columns' `costs`."""
    if len(weight) > _ROWS_AT_ONCE:
        return torch.cat(
            [best_scales(it, costs, bits, group) for it in weight.split(_ROWS_AT_ONCE)]
        )
    values, costs = weight.unflatten(1, (-1, group)), costs.reshape(-1, group)
    low, high = -(2 ** (bits - 1)), 2 ** (bits - 1) - 1
    widest = (values.amax(2, True) / high).maximum(values.amin(2, True) / low).clamp(min=1e-12)
    best: torch.Tensor = widest
    most = torch.zeros_like(widest)
    for share in _CLIPPINGS:
        steps = (values / (widest * share)).round_().clamp_(low, high)
        weighted = steps * costs
        overlap = (weighted * values).sum(2, True)
        scales = overlap / (weighted * steps).sum(2, True).clamp(min=1e-30)
        best, most = scales.where(overlap * scales > most, best), most.maximum(overlap * scales)
    # As XNNPACK keeps them.
    return best.squeeze(2).clamp(min=1e-12).bfloat16().float()


def in_groups(
    weight: torch.Tensor, bits: int, group: int, compensation: Compensation | None
) -> tuple[torch.Tensor, torch.Tensor]:
    """A layer's integers and scales. An embedding's columns cannot make up for each other."""
    costs = compensation.weights if compensation else torch.ones(weight.shape[1])
    scales, half = best_scales(weight, costs, bits, group), torch.tensor(2.0 ** (bits - 1))
    each = scales.repeat_interleave(group, 1)
    if compensation is None:
        return (weight / each).round_().clamp_(-half, half - 1).to(torch.int8), scales
    parts = (it.unflatten(1, (len(costs), -1)).transpose(0, 1) for it in (weight, each))
    steps = compensation.rounded(next(parts), next(parts), -half, half - 1)
    return steps.transpose(0, 1).flatten(1).to(torch.int8).contiguous(), scales
