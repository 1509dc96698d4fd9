"""Applies a target's overrides to its program and its quantizer."""

import itertools
from collections.abc import Iterable
from typing import Any

from torch.export import ExportedProgram
from torchao.quantization.pt2e.quantizer import Quantizer

from opgap.configs.backend_target import BackendTarget
from opgap.configs.overrides import CALIBRATIONS, FLOAT, LAYER_WAYS, REWRITES, SMOOTH, Override
from opgap.configs.rules import Selection
from opgap.tasks.backends.base import Backend, load_backend
from opgap.tasks.engine.quantize.mixed import Choice, MixedQuantizer, keep_in_float32
from opgap.tasks.engine.quantize.ranges import Recalibrated
from opgap.tasks.engine.quantize.rewrites import rewrite
from opgap.tasks.graphs.delegation.rules import Operators
from opgap.tasks.graphs.operators import base_name, call_nodes
from opgap.tasks.graphs.saving import export_again


def overridden(
    program: ExportedProgram, target: BackendTarget, example: tuple[Any, ...]
) -> ExportedProgram:
    """With the overrides that change the graph itself."""
    rewrites, widened = rewrites_of(target), target.precision_overrides if target.casts_to else []
    if not (rewrites or widened):
        return program
    module = program.module(check_guards=False)
    if widened:
        keep_in_float32(module, lambda node: any(chosen_by(it)(node) for it in widened))
    for override in rewrites:
        rewrite(module, chosen_by(override), override.use)
    return export_again(module, program, example)


def quantizer_for(backend: Backend) -> Quantizer:
    target, quantizer = backend.target, backend.run_step("quantizer")
    uses = {override.use for override in target.overrides} & target.other_quantizers.keys()
    others = {use: load_backend(target.using(use)).run_step("quantizer") for use in uses}
    exceptions = [(taken_by(it), others.get(it.use)) for it in target.precision_overrides]
    quantizer = MixedQuantizer(quantizer, exceptions) if exceptions else quantizer
    method = calibration_of(target)
    return Recalibrated(quantizer, method) if method else quantizer


def unmatched_overrides(programs: Iterable[ExportedProgram], target: BackendTarget) -> list[str]:
    nodes, unmatched = [node for it in programs for node in call_nodes(it.graph_module)], []
    for chosen in map(chosen_by, target.overrides):
        matched = {text for node in nodes for text in chosen.selectors_matching(node)}
        unmatched += [text for text in chosen.selectors() if text not in matched]
    return unmatched


def rewrites_of(target: BackendTarget) -> list[Override]:
    return [override for override in target.overrides if override.use in REWRITES]


def calibration_of(target: BackendTarget) -> str | None:
    return next((it.use for it in reversed(target.overrides) if it.use in CALIBRATIONS), None)


def smoothed_by(target: BackendTarget) -> list[Operators]:
    return [chosen_by(override) for override in target.overrides if override.use == SMOOTH]


def layer_ways_of(target: BackendTarget) -> list[tuple[Operators, str]]:
    """Empty if it has none. What a later override gives to another quantizer counts as float."""
    later = itertools.dropwhile(lambda it: it.use not in LAYER_WAYS, target.precision_overrides)
    return [(chosen_by(it), it.use if it.use in LAYER_WAYS else FLOAT) for it in later]


def taken_by(override: Override) -> Choice:
    """A way for one kind of layer leaves the other operators that it selects as they are."""
    chosen, way = chosen_by(override), LAYER_WAYS.get(override.use)
    return (lambda node: base_name(node) == way.op and chosen(node)) if way else chosen


def chosen_by(override: Selection) -> Operators:
    return Operators(ops=override.ops, modules=override.modules, handles=override.handles)
