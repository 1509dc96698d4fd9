"""A model whose linear layers and embeddings can each be switched to any way of quantizing."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node
from torch.nn import functional

from opgap.configs.overrides import FLOAT, LAYER_WAYS
from opgap.tasks.engine.quantize.layerwise import Peaks
from opgap.tasks.graphs.layers import layers_of, quantized, weight_node, weight_of
from opgap.tasks.graphs.tags import HANDLE, get_tag
from opgap.tasks.searches.cure.simulated.rounding import rounded_dynamically, watched
from opgap.tasks.searches.cure.simulated.simulator import Simulator

# It costs a multiplication at run time, so it has to take away a good part of the harm.
_SMOOTHING_GAIN = 0.75
_SCALE_BYTES = {"linear": 2, "embedding": 4}


class Option(NamedTuple):
    size: int
    """In bytes."""
    harm: float
    way: str
    is_smoothed: bool = False


class Layer(torch.nn.Module):
    def __init__(self, op: str, weight: torch.Tensor) -> None:
        super().__init__()
        self.op, self.handles = op, list[int]()
        self.peaks: Peaks | None = None
        self.probes: list[tuple[torch.Tensor, torch.Tensor]] = []
        """Its inputs, and the gradients at its outputs."""
        self.factors = torch.ones(weight.shape[1])
        self.weight = self._in_use = weight
        self._option = self.in_float

    @property
    def in_float(self) -> Option:
        return Option(self.weight.nbytes, 0.0, FLOAT)

    def forward(self, given: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        if self.peaks:
            self.peaks(given)
        kept = given.detach().clone() if torch.is_grad_enabled() else given
        result = self._computed(given, bias)
        return watched(result, lambda gradient: self.probes.append((kept, gradient)))

    def use(self, option: Option) -> None:
        if option[2:] != self._option[2:]:
            self._option, self._in_use = option, self.weight
            if way := LAYER_WAYS.get(option.way):
                weight = self.weight * self.factors if option.is_smoothed else self.weight
                self._in_use = quantized(weight, *way).dequantize()

    def start_calibrating(self) -> None:
        self.peaks = Peaks(self.weight) if self.op == "linear" else None

    def end_calibrating(self) -> None:
        self.factors, self.peaks = self.peaks.factors() if self.peaks else self.factors, None

    def options(self, ways: Sequence[str], may_smooth: bool) -> Iterator[Option]:
        """With the harm that each does alone, as the probes foretell it."""
        rows, columns = self.weight.shape
        given, gradients = self._probed_rows()
        self.use(self.in_float)
        right = self._computed(given)
        for name, way in ((name, LAYER_WAYS[name]) for name in ways):
            if way.op != self.op or columns % (way.group or 1):
                continue
            scales = rows * columns // way.group * _SCALE_BYTES[self.op] if way.group else 4 * rows
            size, tried = rows * columns * way.bits // 8 + scales, []
            for is_smoothed in (False, True) if self.op == "linear" and may_smooth else (False,):
                self.use(option := Option(size + 4 * columns * is_smoothed, 0, name, is_smoothed))
                error = (self._computed(given) - right).mul_(gradients).sum(-1)
                tried.append(option._replace(harm=float(error.square().sum().nan_to_num())))
            yield tried[-1] if tried[-1].harm < _SMOOTHING_GAIN * tried[0].harm else tried[0]
        self.use(self.in_float)
        yield self.in_float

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
            given = rounded_dynamically(given / self.factors if self._option.is_smoothed else given)
        return functional.linear(given, self._in_use, bias)


class Layers:
    def __init__(self, simulator: Simulator, stays_float: Callable[[Node], bool]) -> None:
        self.modules, found = simulator.float_modules(), dict[Any, Layer]()
        for method, module in self.modules.items():
            for node, op in (it for it in layers_of(module) if not stays_float(it[0])):
                key = method, weight_node(node).target, op
                layer = found.setdefault(key, Layer(op, weight_of(module, node)))
                layer.handles.append(get_tag(node, HANDLE))
                module.add_module(name := f"{node.name}_layer", layer)
                given = (node.args[0], *node.args[2:]) if op == "linear" else node.args[1:2]
                with module.graph.inserting_before(node):
                    node.replace_all_uses_with(stand_in := module.graph.call_module(name, given))
                stand_in.meta["val"] = node.meta.get("val")
                module.graph.erase_node(node)
            module.recompile()
        self._bench, self.layers = simulator, [*found.values()]
        # A head may share its weight with an embedding, and then it is stored once in float.
        shared = {layer.weight.data_ptr(): layer.weight.nbytes for layer in self.layers}
        self.other_bytes = max(simulator.weight_bytes - sum(shared.values()), 0)

    def options(self, ways: Sequence[str], may_smooth: bool) -> list[list[Option]]:
        for layer in self.layers:
            layer.start_calibrating()
        self._bench.run(self.modules, self._bench.model.calibration(spares_samples=True))
        for layer in self.layers:
            layer.end_calibrating()
        self._bench.probe(self.modules)
        return [[*layer.options(ways, may_smooth)] for layer in self.layers]
