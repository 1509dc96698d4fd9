"""A model as the backend's quantizer calibrates it, with rounding in the place of each observer."""

import functools
import math
from collections.abc import Mapping
from operator import attrgetter
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torchao.quantization.pt2e import FakeQuantizeBase, ObserverBase

from opgap.tasks.backends.base import Backend
from opgap.tasks.engine.quantize.quantize import calibrate
from opgap.tasks.engine.quantize.weight_file import change_weights
from opgap.tasks.graphs.fusions import CLAMPS, is_convolution
from opgap.tasks.graphs.operators import base_name, is_compute
from opgap.tasks.graphs.tags import HANDLE, get_tag
from opgap.tasks.searches.cure.simulated.rounding import rounded, rounded_dynamically, watched
from opgap.tasks.searches.cure.simulated.simulator import Simulator
from opgap.tasks.searches.cure.tuning.changes import Changes
from opgap.tasks.searches.cure.tuning.regridding import Grid


class Rounding(torch.nn.Module):
    """Of one tensor. With gradients on, it leaves that in float and adds up its harm."""

    def __init__(
        self, node: Node, observer: Any, scales: Any, constant: torch.Tensor | None
    ) -> None:
        super().__init__()
        self.handles, self.constant, self.harm = _operators_at(node), constant, 0.0
        self._scales, self._range = scales, (observer.quant_min, observer.quant_max)
        self._axis = getattr(observer, "ch_axis", None) or 0
        self._axes = (1, 2, 3) if any(map(is_convolution, node.users)) else (-1,)

    @property
    def saved_bytes(self) -> int:
        bits = math.ceil(math.log2(self._range[1] - self._range[0]))
        return 0 if self.constant is None else self.constant.numel() * (32 - bits) // 8

    @property
    def is_clipped_bias(self) -> bool:
        if self.constant is None or self.constant.dim() != 1 or self._scales is None:
            return False
        return bool((self.constant / self._scales[0]).abs().max() > 2 * self._range[1])

    @property
    def grid(self) -> Grid | None:
        """Of a weight whose steps are the same on both sides of zero."""
        if self.constant is None or self.constant.dim() < 2 or self._scales is None:
            return None
        scales, zero_points = self._scales
        is_plain = not zero_points.any() and (scales.numel() == 1 or self._axis == 0)
        return Grid(self.constant, scales.float(), *self._range) if is_plain else None

    def forward(self, tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.is_floating_point():
            return tensor
        if not torch.is_grad_enabled():
            return self._round(tensor) if self.constant is None else self._rounded_constant
        error = self._round(tensor.detach()) - tensor.detach()
        return watched(tensor, functools.partial(self._add_harm, error))

    @functools.cached_property
    def _rounded_constant(self) -> torch.Tensor:
        assert self.constant is not None
        return self._round(self.constant)

    def _round(self, tensor: torch.Tensor) -> torch.Tensor:
        if self._scales is None:
            return rounded_dynamically(tensor, self._axes[: tensor.dim()])
        shape = [-1 if axis == self._axis else 1 for axis in range(tensor.dim())]
        scale, zero_point = (it.float().reshape(shape) for it in self._scales)
        return rounded(tensor, scale, zero_point, *self._range)

    def _add_harm(self, error: torch.Tensor, gradient: torch.Tensor) -> None:
        # The first sum is steady for noise, and the second also sees a bias or a clipping.
        terms = (error * gradient).nan_to_num_()
        self.harm += float(terms.square().sum() + terms.sum().square())


class Calibrated:
    def __init__(
        self, simulator: Simulator, backend: Backend, changes: Mapping[str, Changes]
    ) -> None:
        model, modules = simulator.model, changed_modules(simulator, changes)
        examples = {name: model.example(name) for name in modules}
        samples = model.calibration(spares_samples=backend.target.spares_samples)
        calibrate(modules, backend, samples, examples, model.facts.state)
        self.modules, self.roundings = modules, list[Rounding]()
        scales_of = functools.cache(lambda observer: observer.calculate_qparams())
        for module in modules.values():
            for node in [it for it in module.graph.nodes if it.op == "call_module"]:
                observer: Any = module.get_submodule(node.target)
                if not isinstance(observer, ObserverBase | FakeQuantizeBase):
                    continue
                stand_in: torch.nn.Module = torch.nn.Identity()
                if not observer.dtype.is_floating_point:
                    scales = None if observer.is_dynamic else scales_of(observer)
                    stand_in = Rounding(
                        node, observer, scales, _constant(module, node, model.facts.state)
                    )
                    self.roundings.append(stand_in)
                module.add_module(name := f"{node.name}_rounding", stand_in)
                node.target = name
            module.recompile()
        self.size = simulator.weight_bytes - sum(it.saved_bytes for it in self.roundings)


def changed_modules(simulator: Simulator, changes: Mapping[str, Changes]) -> dict[str, GraphModule]:
    modules = simulator.float_modules()
    for method, own in changes.items():
        change_weights(modules[method], vars(own))
    return modules


def _constant(module: torch.nn.Module, node: Node, state: tuple[str, ...]) -> torch.Tensor | None:
    source = node.all_input_nodes[0]
    is_constant = source.op == "get_attr" and source.target not in state
    return attrgetter(str(source.target))(module).detach() if is_constant else None


def _operators_at(observer: Node) -> tuple[int, ...]:
    """What computes the tensor, and what reads it. Either would round it again."""
    found, seen = set(), {observer}
    for step in (lambda node: node.all_input_nodes[:1], lambda node: node.users):
        pending = [*step(observer)]
        while pending:
            seen.add(node := pending.pop())
            is_call = node.op == "call_function"
            found.update([get_tag(node, HANDLE)] * is_call)
            # An activation is quantized with the layer before it.
            is_fused = is_call and base_name(node) in CLAMPS and node not in observer.users
            if not (is_call and is_compute(node)) or is_fused:
                pending += (it for it in step(node) if it not in seen)
    return tuple(sorted(found - {None}))
