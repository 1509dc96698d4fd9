"""Quantizes chosen layers each in its own way, and rescales them first as SmoothQuant does."""

import contextlib
import copy
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from opgap.configs.errors import SettingError, suggest
from opgap.configs.overrides import FLOAT, LAYER_WAYS
from opgap.configs.targets import FORWARD
from opgap.tasks.engine.model.eager import run_graphs
from opgap.tasks.engine.quantize.mixed import Choice
from opgap.tasks.graphs.layers import drop_unused_weights, layers_of, quantize_weights, weight_of
from opgap.tasks.graphs.samples import Call

# A channel that calibration found idle would otherwise be blown up without bound.
_WIDEST_RESCALING = 30.0


def quantize_layers(
    module: GraphModule, ways: Sequence[tuple[Choice, str]], steps: Any = None
) -> None:
    """Changes `program.module()` in place. Export it again afterwards.

    Where several choices match a layer, the last one counts. `steps` is from `load_weights`.
    """
    for _, name in ways:
        if name not in (FLOAT, *LAYER_WAYS):
            raise SettingError(f"Unknown layer quantization '{name}'. {suggest(name, LAYER_WAYS)}")

    def way_of(node: Node, op: str) -> tuple[int, int | None] | None:
        matching = (LAYER_WAYS.get(name) for chosen, name in reversed(ways) if chosen(node))
        way = next((it for it in matching if it is None or it.op == op), None)
        fits = way and weight_of(module, node).shape[1] % (way.group or 1) == 0
        return (way.bits, way.group) if way and fits else None

    quantize_weights(module, way_of, steps)


def smooth(module: GraphModule, chosen: Choice, calibration: Iterable[Sequence[Any]]) -> None:
    """Changes `program.module()` in place. `calibration` has the arguments of some calls."""
    with smoothing(module, chosen):
        for inputs in calibration:
            [*run_graphs({FORWARD: module}, [Call(FORWARD, inputs)], module.buffers())]


@contextlib.contextmanager
def smoothing(module: GraphModule, chosen: Choice) -> Iterator[None]:
    """Moves outliers from the inputs into the weights, by what it sees until the block ends."""
    watched = {}
    for node in [node for node, op in layers_of(module) if op == "linear" and chosen(node)]:
        module.add_module(name := f"{node.name}_peaks", Peaks(weight_of(module, node)))
        with module.graph.inserting_before(node):
            watched[node] = module.graph.call_module(name, node.args[:1])
    module.recompile()
    yield
    for node, watcher in watched.items():
        factors = getattr(module, str(watcher.target)).factors()
        module.graph.erase_node(watcher)
        delattr(module, str(watcher.target))
        for name, value in (
            ("factors", 1 / factors),
            ("weight", weight_of(module, node) * factors),
        ):
            module.register_parameter(f"{node.name}_{name}", torch.nn.Parameter(value, False))
        with module.graph.inserting_before(node):
            scaled = node.args[0], module.graph.get_attr(f"{node.name}_factors")
            product = module.graph.call_function(torch.ops.aten.mul.Tensor, scaled)
            product.meta = {**copy.copy(node.meta), "val": node.all_input_nodes[0].meta.get("val")}
            node.args = product, module.graph.get_attr(f"{node.name}_weight"), *node.args[2:]
    drop_unused_weights(module)


class Peaks(torch.nn.Module):
    """The largest value in each channel of a linear layer's inputs. Call it on them."""

    def __init__(self, weight: torch.Tensor) -> None:
        super().__init__()
        self._weight = weight.detach()
        self._of_inputs: torch.Tensor | None = None

    def forward(self, given: torch.Tensor) -> None:
        peaks = given.detach().reshape(-1, given.shape[-1]).abs().amax(0)
        self._of_inputs = peaks if self._of_inputs is None else peaks.maximum(self._of_inputs)

    def factors(self) -> torch.Tensor:
        return smoothing_factors(self._weight, self._of_inputs)


def smoothing_factors(weight: torch.Tensor, peaks: torch.Tensor | None) -> torch.Tensor:
    """What to divide each channel of the input by, so that both sides get the same peak."""
    if peaks is None:
        return torch.ones(weight.shape[1])
    least = torch.finfo(torch.float32).eps
    factors = (peaks + least).sqrt() / (weight.abs().amax(0) + least).sqrt()
    return (factors / factors.median()).clamp(1 / _WIDEST_RESCALING, _WIDEST_RESCALING)
