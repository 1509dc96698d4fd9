"""Gives a channel whose weights are nearly zero a scale at which its bias still fits 32 bits."""

from collections.abc import Mapping

import torch
from torch.fx import Node

from opgap.tasks.graphs.operators import arguments, is_batch_norm
from opgap.tasks.searches.cure.tuning.moments import Moments

# A bias has the product of two scales: the weights' of 127 steps, and the input's of up to 16 bits.
_LEAST_SHARE = 2 * 127 * 2**16 / 2**31


def lifted(
    layer: Node, weights: Mapping[str, torch.Tensor], seen: Moments
) -> dict[str, torch.Tensor]:
    """One weight of each such channel is raised: the one whose input is smallest."""
    name = str(layer.all_input_nodes[1].target)
    weight = weights[name].flatten(1).clone()
    least = _LEAST_SHARE * _offsets(layer, weights).abs() / seen.peaks.max()
    (idle,) = ((weight.abs().amax(1) < least) & least.isfinite()).nonzero(as_tuple=True)
    quietest = seen.products.diagonal(dim1=1, dim2=2).reshape(seen.groups, -1).argmin(1)
    weight[idle, quietest[idle // (len(weight) // seen.groups)]] = least[idle]
    return {name: weight.reshape(weights[name].shape)} if len(idle) else {}


def _offsets(layer: Node, weights: Mapping[str, torch.Tensor]) -> torch.Tensor:
    """Each channel's bias, with that of a batch norm taken back through the norm's gain."""

    def held(node: Node, name: str, default: float) -> torch.Tensor:
        source = arguments(node).get(name)
        return weights.get(getattr(source, "target", ""), torch.tensor(default))

    offsets = held(layer, "bias", 0.0)
    for norm in filter(is_batch_norm, layer.users):
        gain = (
            held(norm, "weight", 1.0)
            / (held(norm, "running_var", 1.0) + arguments(norm)["eps"]).sqrt()
        )
        offsets = offsets - held(norm, "running_mean", 0.0) + held(norm, "bias", 0.0) / gain
    return offsets.expand(layer.all_input_nodes[1].meta["val"].shape[0])
