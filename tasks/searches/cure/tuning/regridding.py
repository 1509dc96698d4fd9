"""Chooses where each weight lands on the steps that the backend's own quantizer will give it."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch.fx import Node

from opgap.tasks.graphs.operators import arguments, is_batch_norm
from opgap.tasks.searches.cure.tuning.compensating import Compensation
from opgap.tasks.searches.cure.tuning.moments import Moments

# Pictures give many more rows than there are columns, so their moments can be trusted further.
_DAMPING, _LEAST_SPREAD = 0.01, 1e-4


class Grid(NamedTuple):
    weight: torch.Tensor
    """As the quantizer sees it, with any batch norm folded in."""
    scales: torch.Tensor
    """One, or one for each row."""
    low: int
    high: int


def regridded(
    layer: Node, weights: Mapping[str, torch.Tensor], grid: Grid, seen: Moments
) -> dict[str, torch.Tensor]:
    """Float weights that round to the chosen steps, and a bias that takes out the mean error."""
    name = str(layer.all_input_nodes[1].target)
    weight, folded = weights[name].flatten(1), grid.weight.reshape(len(weights[name]), -1)
    peaks = weight.abs().amax(1, True)
    steps = grid.scales.reshape(-1, 1) * peaks / folded.abs().amax(1, True)
    is_usable = steps.isfinite() & (steps > 0)
    signs = (weight * folded).sum(1, True).sign()
    # In the quantizer's own sign, since its range is not symmetric.
    steps = (steps * signs).where(is_usable, 1.0)
    nearest = (weight / steps).round().clamp(grid.low, grid.high)
    # The scales come from the largest weights, so those stay, and no other may outgrow them.
    is_kept = (weight.abs() == peaks) | ~is_usable
    reach = (peaks / steps.abs()).floor().clamp(max=grid.high)
    low, high = (nearest.where(is_kept, it) for it in (-reach, reach))

    def in_parts(matrix: torch.Tensor) -> torch.Tensor:
        whole = matrix.expand_as(weight).reshape(
            seen.groups, -1, seen.parts, seen.width // seen.parts
        )
        return whole.transpose(1, 2).flatten(0, 1)

    offset, means = _offset_of(layer, weights), seen.sums / seen.count
    centres = means.reshape(len(seen.products), -1) * bool(offset)
    spread = seen.products / seen.count - centres[:, :, None] * centres[:, None]
    # Of a channel that hardly varies, that difference is mostly rounding.
    spread += torch.diag_embed(centres.square() * _LEAST_SPREAD)
    compensation = Compensation.of(spread, _DAMPING + seen.width / (seen.width + seen.count))
    chosen = compensation.rounded(*map(in_parts, (weight, steps, low, high)))
    landed = chosen.unflatten(0, (seen.groups, -1)).transpose(1, 2).reshape(weight.shape) * steps
    landed = landed.where(is_usable, weight)
    changed = {name: weight.where(is_kept, landed).reshape(weights[name].shape)}
    if offset:
        errors = (landed - weight).unflatten(0, (seen.groups, -1))
        changed[offset[0]] = weights[offset[0]] + offset[1] * (errors @ means[..., None]).flatten()
    return changed


def _offset_of(layer: Node, weights: Mapping[str, torch.Tensor]) -> tuple[str, int] | None:
    """What can take up a constant error of each channel, and with which sign."""
    reader = next(iter(layer.users))
    is_normed = len(layer.users) == 1 and is_batch_norm(reader)
    mean = arguments(reader).get("running_mean") if is_normed else None
    for node, sign in ((arguments(layer).get("bias"), -1), (mean, 1)):
        if isinstance(node, Node) and node.target in weights and len(node.users) == 1:
            return str(node.target), sign
    return None
