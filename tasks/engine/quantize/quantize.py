"""Post-training quantization, by the backend's own steps."""

import contextlib
import copy
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from opgap.configs.targets import FORWARD
from opgap.tasks.backends.base import Backend
from opgap.tasks.compat import patches
from opgap.tasks.engine.handles.recovery import Provenance
from opgap.tasks.engine.model.eager import agrees, run_graphs
from opgap.tasks.engine.quantize.layerwise import quantize_layers, smoothing
from opgap.tasks.engine.quantize.overrides import (
    layer_ways_of,
    quantizer_for,
    smoothed_by,
    taken_by,
)
from opgap.tasks.engine.quantize.weight_file import load_weights
from opgap.tasks.graphs.fusions import is_convolution
from opgap.tasks.graphs.operators import base_name, is_dequantize
from opgap.tasks.graphs.program import Program
from opgap.tasks.graphs.samples import Call, Sample
from opgap.tasks.graphs.saving import export_again
from opgap.tasks.graphs.state import tie_state


def quantize(
    program: ExportedProgram, backend: Backend, inputs: tuple[Any, ...]
) -> ExportedProgram:
    """One method, calibrated on one call."""
    samples, examples = [[Call(FORWARD, inputs)]], {FORWARD: inputs}
    return quantize_methods({FORWARD: program}, backend, lambda: samples, examples)[0][FORWARD]


def quantize_methods(
    programs: Mapping[str, ExportedProgram],
    backend: Backend,
    calibration: Callable[[], Iterable[Sample]],
    examples: Mapping[str, tuple[Any, ...]],
    state: Sequence[str] = (),
    weights: Path | None = None,
) -> tuple[dict[str, ExportedProgram], bool]:
    """Also whether the passes before quantization, such as folding, changed the float results."""
    modules = {name: program.module(check_guards=False) for name, program in programs.items()}
    target, is_rewritten = backend.target, False
    steps = {name: weights and load_weights(it, weights, name) for name, it in modules.items()}
    if smoothed := smoothed_by(target):
        _smooth(modules, lambda node: any(it(node) for it in smoothed), calibration(), state)
    if backend.steps.quantize_weights:
        kept = [*map(taken_by, target.precision_overrides)]
        for module in modules.values():
            backend.run_step(
                "quantize_weights", module, keeps_float=lambda node: any(it(node) for it in kept)
            )
    elif not target.quantizes_only_layers:
        is_rewritten = calibrate(modules, backend, calibration(), examples, state)
        modules = {it: backend.for_method(it).run_step("convert", modules[it]) for it in modules}
    if ways := layer_ways_of(target):
        for name, module in modules.items():
            quantize_layers(module, ways, steps[name])
    again = {name: export_again(it, programs[name], examples[name]) for name, it in modules.items()}
    return again, is_rewritten


def _smooth(
    modules: Mapping[str, Any],
    chosen: Callable[[Node], bool],
    calibration: Iterable[Sample],
    state: Sequence[str],
) -> None:
    buffers = tie_state(modules.values(), state).values()
    with contextlib.ExitStack() as watching:
        for module in modules.values():
            watching.enter_context(smoothing(module, chosen))
        for sample in calibration:
            deque(run_graphs(modules, sample, buffers), 0)


def calibrate(
    modules: dict[str, Any],
    backend: Backend,
    calibration: Iterable[Sample],
    examples: Mapping[str, tuple[Any, ...]],
    state: Sequence[str],
) -> bool:
    """Puts each calibrated module in the place of the float one."""
    tie_state(modules.values(), state)
    # Taken before the observers arrive, whose own buffers have to accumulate.
    buffers = [buffer for module in modules.values() for buffer in module.buffers()]
    samples = iter(calibration)
    first = next(samples)
    (expected,) = map(copy.deepcopy, run_graphs(modules, copy.deepcopy([first[0]]), buffers))
    for name, module in modules.items():
        given = next((call.inputs for call in first if call.method == name), examples[name])
        modules[name] = _prepare(module, backend.for_method(name), given)
    unseen = {*modules}

    def observe(sample: Sample) -> list[Any]:
        unseen.difference_update(call.method for call in sample)
        results = run_graphs(modules, sample, buffers)
        outputs = copy.deepcopy(next(results))
        deque(results, 0)
        return [*outputs]

    pairs = zip(expected, observe(first), strict=True)
    is_rewritten = not all(agrees(*pair) for pair in pairs if isinstance(pair[0], torch.Tensor))
    for sample in samples:
        observe(sample)
    for name in sorted(unseen):
        observe([Call(name, copy.deepcopy(examples[name]))])
    return is_rewritten


def _prepare(module: GraphModule, backend: Backend, inputs: Sequence[Any]) -> Any:
    quantizer, provenance = quantizer_for(backend), Provenance(module, inputs)
    with patches.TRANSFORM_FOR_ANNOTATION.around(
        lambda run, graph: provenance.restore(run(graph)), on=quantizer
    ):
        return backend.run_step("prepare", module, quantizer)


def quantized_weight_share(programs: Iterable[Program]) -> float | None:
    """By elements, of the weights of linear layers and convolutions."""
    weights = {
        weight
        for program in programs
        for node in program.calls
        if base_name(node) == "linear" or is_convolution(node)
        if isinstance(weight := node.args[1], Node) and weight not in program.varying
    }
    sizes = {weight: weight.meta["val"].numel() for weight in weights}
    quantized = sum(size for weight, size in sizes.items() if is_dequantize(weight))
    return round(quantized / sum(sizes.values()), 4) if any(sizes.values()) else None
