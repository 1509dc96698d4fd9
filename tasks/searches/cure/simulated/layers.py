"""A model whose linear layers and embeddings can each be switched to any way of quantizing."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node
from torch.nn import functional

from opgap.configs.overrides import FLOAT, LAYER_WAYS, LayerWay
from opgap.tasks.engine.quantize.layerwise import smoothing_factors
from opgap.tasks.engine.quantize.weight_file import change_weights, norm_of
from opgap.tasks.graphs.layers import layers_of, quantized, weight_node, weight_of
from opgap.tasks.graphs.operators import base_name
from opgap.tasks.graphs.progress import counted
from opgap.tasks.graphs.tags import HANDLE, get_tag
from opgap.tasks.searches.cure.simulated.observing import observe
from opgap.tasks.searches.cure.simulated.rounding import rounded_dynamically, watched
from opgap.tasks.searches.cure.simulated.simulator import Simulator
from opgap.tasks.searches.cure.tuning.changes import Changes
from opgap.tasks.searches.cure.tuning.compensating import DAMPING, Compensation, in_groups
from opgap.tasks.searches.cure.tuning.moments import Moments
from opgap.tasks.searches.cure.tuning.rescaling import by_activations, rescale
from opgap.tasks.searches.deadline import Deadline

# It costs a multiplication at run time, so it has to take away a good part of the harm.
_SMOOTHING_GAIN = 0.75
_SCALE_BYTES = {"linear": 2, "embedding": 4}
_RESCALING = {4: 0.2, 8: 0.5}


# Layers that read one tensor follow each other.
@functools.lru_cache(1)
def _compensation_of(seen: Moments) -> Compensation:
    """From fewer rows than it has columns, a layer would only learn those by heart."""
    return Compensation.of(seen.products, DAMPING + (seen.products.shape[1] / seen.count) ** 2)


class Option(NamedTuple):
    size: int
    """In bytes."""
    harm: float
    way: str
    is_smoothed: bool = False


class Layer(torch.nn.Module):
    def __init__(self, op: str, weight: torch.Tensor, seen: Moments | None) -> None:
        super().__init__()
        self.op, self.handles, self._seen = op, list[int](), seen
        self.names: set[tuple[str, str]] = set()
        """Of its weight, with the method."""
        self.probes: list[tuple[torch.Tensor, torch.Tensor]] = []
        """Its inputs, and the gradients at its outputs."""
        self.steps: dict[str, tuple[torch.Tensor, torch.Tensor]] = {}
        """The integers and scales of the ways that it does not round to the nearest."""
        self.weight = self._in_use = weight
        self._option = self.in_float

    @property
    def in_float(self) -> Option:
        return Option(self.weight.nbytes, 0.0, FLOAT)

    @functools.cached_property
    def _factors(self) -> torch.Tensor:
        return smoothing_factors(self.weight, self._seen.peaks if self._seen else None)

    def forward(self, given: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        kept = given.detach().clone() if torch.is_grad_enabled() else given
        result = self._computed(given, bias)
        return watched(result, lambda gradient: self.probes.append((kept, gradient.bfloat16())))

    def use(self, option: Option) -> None:
        if option[2:] == self._option[2:]:
            return
        self._option, self._in_use = option, self.weight
        if option.way in self.steps:
            steps, scales = self.steps[option.way]
            self._in_use = (steps.unflatten(1, (scales.shape[1], -1)) * scales[..., None]).flatten(
                1
            )
        elif way := LAYER_WAYS.get(option.way):
            weight = self.weight * self._factors if option.is_smoothed else self.weight
            self._in_use = quantized(weight, *way).dequantize()

    def plain(self, ways: Iterable[str]) -> Iterator[Option]:
        """Those that fit it, with no harm known."""
        rows, columns = self.weight.shape
        for name, way in ((name, LAYER_WAYS[name]) for name in ways):
            if way.op == self.op and not columns % (way.group or 1):
                groups = rows * columns // way.group * _SCALE_BYTES[self.op] if way.group else 0
                yield Option(rows * columns * way.bits // 8 + (groups or 4 * rows), 0, name)

    def options(self, ways: Sequence[str], may_smooth: bool, may_tune: bool) -> Iterator[Option]:
        """With the harm that each does alone, as the probes foretell it."""
        given, gradients = self._probed_rows()
        self.use(self.in_float)
        right = self._computed(given)
        for plain in self.plain(ways):
            way, tried = LAYER_WAYS[plain.way], []
            if may_tune and way.group:
                self.steps[plain.way] = self._tuned(way)
            can_smooth = may_smooth and self._seen and plain.way not in self.steps
            smoothed = plain._replace(size=plain.size + 4 * self.weight.shape[1], is_smoothed=True)
            for option in (plain, smoothed) if can_smooth else (plain,):
                self.use(option)
                error = (self._computed(given) - right).mul_(gradients).sum(-1)
                tried.append(option._replace(harm=float(error.square().sum().nan_to_num())))
            yield tried[-1] if tried[-1].harm < _SMOOTHING_GAIN * tried[0].harm else tried[0]
        self.use(self.in_float)
        yield self.in_float

    def _tuned(self, way: LayerWay) -> tuple[torch.Tensor, torch.Tensor]:
        assert way.group
        compensation = _compensation_of(self._seen) if self._seen else None
        return in_groups(self.weight.float(), way.bits, way.group, compensation)

    def _probed_rows(self) -> tuple[torch.Tensor, torch.Tensor]:
        rows, columns = self.weight.shape
        is_linear = self.op == "linear"
        nothing = (
            torch.zeros(1, columns if is_linear else 1),
            torch.zeros(1, rows if is_linear else columns),
        )
        pairs, self.probes = self.probes or [nothing], []
        given = [it.reshape(-1, columns) if is_linear else it.long().flatten() for it, _ in pairs]
        return torch.cat(given), torch.cat([it.reshape(-1, it.shape[-1]) for _, it in pairs])

    def _computed(self, given: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        if self.op == "embedding":
            return functional.embedding(given, self._in_use)
        if self._option.way != FLOAT:
            given = rounded_dynamically(
                given / self._factors if self._option.is_smoothed else given
            )
        return functional.linear(given, self._in_use, bias)


class Layers:
    def __init__(
        self, simulator: Simulator, stays_float: Callable[[Node], bool], bits: int | None = None
    ) -> None:
        """With `bits`, the float model is first calibrated, and rescaled to suit that many."""
        self.modules, found = simulator.float_modules(), dict[Any, Layer]()
        moments, self._written = observe(simulator, self.modules) if bits else ({}, [])
        self.changes = {method: Changes() for method in self.modules}
        for method, module in self.modules.items():
            # Methods may share a layer, which each would rescale in its own way.
            if bits and len(self.modules) == 1:
                linear = {it: seen for it, seen in moments.items() if base_name(it) == "linear"}
                self.changes[method] = rescale(module, linear, by_activations(_RESCALING[bits]))
                change_weights(module, vars(self.changes[method]))
            for node, op in (it for it in layers_of(module) if not stays_float(it[0])):
                weight, name = weight_of(module, node), weight_node(node).target
                key = op, weight.shape, norm_of(weight) if len(self.modules) > 1 else name
                layer = found.setdefault(key, Layer(op, weight, moments.get(node)))
                layer.handles.append(get_tag(node, HANDLE))
                layer.names.add((method, name))
                _replace(module, node, layer)
            module.recompile()
        self._bench, self.layers = simulator, [*found.values()]
        # A head may share its weight with an embedding, and then it is stored once in float.
        shared = {layer.weight.data_ptr(): layer.weight.nbytes for layer in self.layers}
        self.other_bytes = max(simulator.weight_bytes - sum(shared.values()), 0)

    def options(
        self, ways: Sequence[str], may_smooth: bool, deadline: Deadline
    ) -> list[list[Option]]:
        """Once the time is up, the remaining layers are rounded to the nearest."""
        self._bench.probe(self.modules, self._written)
        layers = counted(self.layers, "layer")
        return [[*it.options(ways, may_smooth, deadline.has_time)] for it in layers]

    def keep_steps(self, choices: Iterable[Sequence[Option]]) -> None:
        """Adds those of these choices to the changes."""
        for layer, option in (it for own in choices for it in zip(self.layers, own, strict=True)):
            for method, name in sorted(layer.names) if option.way in layer.steps else ():
                self.changes[method].steps[(name, *LAYER_WAYS[option.way])] = layer.steps[
                    option.way
                ]


def _replace(module: torch.fx.GraphModule, node: Node, layer: Layer) -> None:
    module.add_module(name := f"{node.name}_layer", layer)
    given = (node.args[0], *node.args[2:]) if layer.op == "linear" else node.args[1:2]
    with module.graph.inserting_before(node):
        node.replace_all_uses_with(stand_in := module.graph.call_module(name, given))
    stand_in.meta["val"] = node.meta.get("val")
    module.graph.erase_node(node)
