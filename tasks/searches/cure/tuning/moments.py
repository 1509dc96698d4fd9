"""What calibration shows of the inputs of linear layers and convolutions."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.nn import functional

from opgap.tasks.graphs.operators import arguments, base_name

# A wider layer is taken in parts, since memory grows with the square of this.
_WIDEST = 4608
_MOST_PLACES = 512
Watcher = Callable[[torch.Tensor], None]


class Moments:
    """Of the columns that a weight's rows are multiplied by, for each group of a convolution."""

    def __init__(self, layer: Node) -> None:
        weight, given = layer.all_input_nodes[1].meta["val"], arguments(layer)
        self._window = {it: given.get(it) for it in ("dilation", "padding", "stride")}
        self._kernel, self.groups = weight.shape[2:], given.get("groups", 1)
        self.width, self.count = int(weight.shape[1:].numel()), 0
        self.parts = next(it for it in range(1, self.width + 1) if self._fits(it))
        size = self.width // self.parts
        self.sums = torch.zeros(self.groups, self.width)
        self.products = torch.zeros(self.groups * self.parts, size, size)
        self.peaks = torch.zeros(weight.shape[1] * self.groups)
        """Of each channel."""
        self._random = torch.Generator().manual_seed(0)

    def _fits(self, parts: int) -> bool:
        return self.width % parts == 0 and self.width // parts <= _WIDEST

    @property
    def squares(self) -> torch.Tensor:
        """The mean of each channel's."""
        diagonal = self.products.diagonal(dim1=1, dim2=2) / max(self.count, 1)
        return diagonal.reshape(len(self.peaks), -1).mean(1)

    def add(self, given: torch.Tensor) -> None:
        given = given.detach().float().nan_to_num(0, 0, 0)
        if not given.numel():
            return
        rows = self._patches(given) if self._kernel else given.reshape(-1, self.width)
        by_channel = given.movedim(-1 - len(self._kernel), -1).reshape(-1, len(self.peaks))
        self.peaks = self.peaks.maximum(by_channel.abs().amax(0))
        self.count += len(rows)
        self.sums += rows.sum(0).reshape(self.sums.shape)
        parts = rows.reshape(len(rows), len(self.products), -1).transpose(0, 1)
        self.products.baddbmm_(parts.mT, parts)

    def divide(self, factors: torch.Tensor) -> None:
        """As if each channel had been divided by its factor."""
        columns = factors.repeat_interleave(self.sums.numel() // len(factors))
        self.sums /= columns.reshape(self.sums.shape)
        self.peaks /= factors
        columns = columns.reshape(len(self.products), -1)
        self.products /= columns[:, :, None] * columns[:, None, :]

    def _patches(self, image: torch.Tensor) -> torch.Tensor:
        flat = 2 - len(self._kernel)
        image = image.reshape(-1, len(self.peaks), *[1] * flat, *image.shape[-len(self._kernel) :])
        window: dict[str, Any] = {
            name: [int(name != "padding")] * flat + [*it] * (len(self._kernel) // len(it))
            for name, it in self._window.items()
            if it
        }
        patches = functional.unfold(image, (*[1] * flat, *self._kernel), **window)
        places = torch.randperm(patches.shape[2], generator=self._random)[:_MOST_PLACES]
        return patches[:, :, places].mT.flatten(0, 1)


def is_layer(node: Node) -> bool:
    """A linear layer or a plain convolution, with a weight that the model holds."""
    if node.op != "call_function" or base_name(node) not in ("linear", "conv1d", "conv2d"):
        return False
    weight = node.args[1]
    is_held = isinstance(weight, Node) and weight.op == "get_attr" and "val" in weight.meta
    return is_held and not isinstance(arguments(node).get("padding"), str)


def moments_of(layers: list[Node]) -> dict[Node, Moments]:
    """Linear layers that read one tensor share theirs."""
    shared: dict[Any, Moments] = {}
    keys = {it: (it.args[0],) if base_name(it) == "linear" else it for it in layers}
    return {it: shared.get(key) or shared.setdefault(key, Moments(it)) for it, key in keys.items()}


@contextlib.contextmanager
def watching(
    module: GraphModule, moments: Mapping[Node, Moments], see: Callable[[Moments, Any], None]
) -> Iterator[None]:
    added = []
    for own, layer in {it: layer for layer, it in moments.items()}.items():
        with module.graph.inserting_before(layer):
            added.append(module.graph.call_function(_named(partial(see, own)), layer.args[:1]))
    module.recompile()
    try:
        yield
    finally:
        for node in added:
            module.graph.erase_node(node)
        module.recompile()


def _named(watcher: Watcher) -> Watcher:
    """The graph's generated code wants a plain function."""

    def watch(given: torch.Tensor) -> None:
        watcher(given)

    return watch
