"""Moves a factor for each channel from the layers that read a tensor into the one that makes it.

That is cross-layer equalization between convolutions, and AWQ's rescaling between linear layers.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node

from opgap.tasks.graphs.operators import arguments, base_name, is_batch_norm
from opgap.tasks.graphs.tags import HANDLE, get_tag
from opgap.tasks.searches.cure.tuning.changes import Changes
from opgap.tasks.searches.cure.tuning.moments import Moments, is_layer

_WIDEST = 30.0
# How far beyond calibration's peak a channel must be able to go before it meets a clamp.
_HEADROOM = 2.0
_ANY_AXIS = ("relu", "leaky_relu", "to", "_to", "contiguous", "clone", "alias", "dropout")
_SPATIAL = ("max_pool2d", "avg_pool2d", "adaptive_avg_pool2d")
_NO_READERS = ("_assert_tensor_metadata", "sym_size")


class Site(NamedTuple):
    path: Sequence[Node]
    """The operators whose outputs change: the maker first."""
    makers: Sequence[tuple[str, bool]]
    """Its weights, and whether the channels are their first axis. Otherwise they broadcast."""
    readers: Sequence[Node]
    axes: int
    """How many follow the channels."""


Rule = Callable[[torch.Tensor, torch.Tensor, Moments], torch.Tensor]
"""The factors, from the maker's and the readers' weights, which have a row for each channel."""


def by_activations(power: float) -> Rule:
    """At 0.5 both sides get the same size, which suits 8 bits. Fewer bits bear less."""
    return lambda maker, readers, seen: (seen.squares / readers.square().mean(1)) ** (power / 2)


def by_weights(maker: torch.Tensor, readers: torch.Tensor, seen: Moments) -> torch.Tensor:
    """For weights with one scale each."""
    return (maker.abs().amax(1) / readers.abs().amax(1)).sqrt()


def rescale(module: GraphModule, moments: Mapping[Node, Moments], rule: Rule) -> Changes:
    """The module stays as it is, and the moments become those of the changed one."""
    changes, weights = Changes(), module.state_dict()

    def multiply(name: str, factors: torch.Tensor) -> None:
        changes.factors.append((name, factors))
        weights[name] = weights[name] * factors

    for site in _sites(module, moments):
        seen, names = moments[site.readers[0]], [_weight_name(it) for it in site.readers]
        columns = (
            _by_input(weights[it], moments[at].groups)
            for at, it in zip(site.readers, names, strict=True)
        )
        factors = rule(_maker_of(site, weights), torch.cat([*columns], 1), seen)
        factors = factors.where(factors.isfinite() & (factors > 0), torch.nan)
        factors = (factors / factors.nanmedian()).nan_to_num(1).clamp(1 / _WIDEST, _WIDEST)
        for top in filter(None, map(_top_of, site.path)):
            factors = _below(top, factors, seen.peaks)
        spread = factors.reshape(-1, *[1] * site.axes)
        for name, is_first in site.makers:
            shape = [-1, *[1] * (weights[name].dim() - 1)] if is_first else spread.shape
            multiply(name, 1 / factors.reshape(shape))
        for reader, name in zip(site.readers, names, strict=True):
            groups, weight = moments[reader].groups, weights[name]
            rows = factors.reshape(groups, -1, *[1] * site.axes)
            multiply(name, rows.repeat_interleave(len(weight) // groups, 0) if groups > 1 else rows)
        for own in {moments[it] for it in site.readers}:
            own.divide(factors)
        changes.outputs |= {get_tag(it, HANDLE): spread for it in site.path}
    return changes


def _below(top: float, factors: torch.Tensor, peaks: torch.Tensor) -> torch.Tensor:
    """A channel that comes near a clamp's top stays as it is, and the others rise towards it."""
    least = peaks * _HEADROOM / top
    is_free = (least < 1) & (peaks > 0)
    if is_free.any() and (least >= 1).any():
        factors = factors * (least / factors)[is_free].median()
    return factors.maximum(least).where(is_free, 1.0)


def _sites(module: GraphModule, moments: Mapping[Node, Moments]) -> Iterator[Site]:
    weights = module.state_dict()
    held = [it for it in module.graph.find_nodes(op="get_attr") if it.target in weights]
    uses = Counter(weights[str(it.target)].data_ptr() for it in held for _ in _readers(it))
    own = {it for it in held if uses[weights[str(it.target)].data_ptr()] == 1}
    own -= {it for it in own if weights[str(it.target)].dtype != torch.float32}
    for source in dict.fromkeys(it.all_input_nodes[0] for it in moments):
        readers = _readers(source)
        if all(it in moments and it.args[0] is source and it.args[1] in own for it in readers):
            (axes, *others) = {it.all_input_nodes[1].meta["val"].dim() - 2 for it in readers}
            if not others and (found := _way_back(source, axes, own)):
                yield Site(*found, readers, axes)


def _way_back(node: Node, axes: int, own: set[Node]) -> tuple[list[Node], list[Any]] | None:
    """To weights that can take the factors, through operators that let a factor pass."""
    if node.op != "call_function" or not isinstance(value := node.meta.get("val"), torch.Tensor):
        return None
    name, given = base_name(node).removesuffix("_"), arguments(node)
    channels, sources = value.shape[-1 - axes], list[Any]()
    is_product = is_layer(node) and given["weight"].meta["val"].dim() - 2 == axes
    is_norm = is_batch_norm(node) and value.dim() - 2 == axes
    is_norm |= (
        name in ("layer_norm", "rms_norm") and not axes and len(given["normalized_shape"]) == 1
    )
    if is_product or is_norm:
        held = [it for it in (given["weight"], given.get("bias")) if it is not None]
        is_own = given["weight"] is not None and own.issuperset(held)
        return ([node], [(it.target, True) for it in held]) if is_own else None
    if name == "mul":
        sources = [it for it in node.all_input_nodes if node.args[0] is not node.args[1]]
        sources = [it for it in sources if _has_channels(it, axes, channels)]
    elif name in _ANY_AXIS or _top_of(node) or (name in _SPATIAL and axes == 2):
        sources = node.all_input_nodes[:1]
    for source in sorted(sources, key=lambda it: it not in own):
        if source in own:
            return [node], [(source.target, False)]
        if _readers(source) == [node] and (found := _way_back(source, axes, own)):
            return [*found[0], node], found[1]
    return None


def _readers(node: Node) -> list[Node]:
    return [it for it in node.users if it.op == "output" or base_name(it) not in _NO_READERS]


def _has_channels(node: Node, axes: int, channels: Any) -> bool:
    value = node.meta.get("val")
    return (
        isinstance(value, torch.Tensor)
        and value.dim() > axes
        and str(value.shape[-1 - axes]) == str(channels)
    )


def _top_of(node: Node) -> float | None:
    """Where a clamp such as ReLU6 ends. Below that, it lets a factor pass."""
    name, given = base_name(node).removesuffix("_"), arguments(node)
    is_from_zero = name == "hardtanh" and given["min_val"] == 0
    return 6.0 if name == "relu6" else given["max_val"] if is_from_zero else None


def _weight_name(layer: Node) -> str:
    return str(layer.all_input_nodes[1].target)


def _by_input(weight: torch.Tensor, groups: int) -> torch.Tensor:
    return torch.unflatten(weight, 0, (groups, -1)).transpose(1, 2).flatten(0, 1).flatten(1)


def _maker_of(site: Site, weights: Mapping[str, torch.Tensor]) -> torch.Tensor:
    """With a batch norm folded into the convolution before it."""
    maker, (name, is_first) = site.path[0], site.makers[0]
    rows = weights[name].reshape(len(weights[name]) if is_first else weights[name].numel(), -1)
    given = arguments(maker)
    if is_batch_norm(maker) and is_layer(given["input"]) and given["running_var"]:
        spread = (weights[given["running_var"].target] + given["eps"]).sqrt()
        rows = weights[_weight_name(given["input"])].flatten(1) * rows / spread[:, None]
    return rows
