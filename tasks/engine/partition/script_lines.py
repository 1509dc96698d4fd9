"""A target's rules and overrides, as lines for a user's own export script."""

import inspect
from collections.abc import Iterator

from opgap.configs.backend_target import BackendTarget
from opgap.configs.lowering_options import argument_code
from opgap.configs.overrides import EVERY_OPERATOR, LAYER_WAYS
from opgap.configs.rules import Rules
from opgap.configs.sources import Source
from opgap.configs.targets import Target
from opgap.tasks.backends.base import Backend, load_backend
from opgap.tasks.backends.lowering import Step
from opgap.tasks.backends.step_source import StepSource
from opgap.tasks.engine.partition.configured import built_in_rules
from opgap.tasks.engine.quantize.overrides import (
    calibration_of,
    chosen_by,
    layer_ways_of,
    rewrites_of,
    smoothed_by,
)
from opgap.tasks.graphs.layers import CONFIGURATIONS

_MARK = "mark_handles(program)  # right after torch.export.export()"
_CONTIGUOUS = (
    "inputs = tuple(x.clone(memory_format=torch.contiguous_format) for x in inputs)"
    "  # before export, and before every call"
)
_CALIBRATION = (
    "# calibration is a list of a few dozen real calls' arguments, such as [(x1,), (x2,), ...]."
)
_CURES = (
    "MixedQuantizer",
    "Operators",
    "Recalibrated",
    "keep_in_float32",
    "load_weights",
    "quantize_layers",
    "rewrite",
    "smooth",
    "use_steps",
)
_INITIALIZING = "from executorch.exir.passes.init_mutable_pass import InitializedMutableBufferPass"


def partitioner_lines(backend: Backend) -> list[str]:
    rules = backend.target.rules
    built_in = list(built_in_rules(rules))
    names = ["ContextPartitioner", *sorted({type(rule).__name__ for rule in built_in})]
    listed = [*map(repr, built_in), *(Source.parse(text).function for text in rules.custom)]
    inner = "partitioner" if backend.target.lowered_by else backend.partitioner_code()
    marks = any(chosen.handles for chosen in rules.keep_on_cpu)
    return [
        f"from opgap.partitioning import {', '.join(names + ['mark_handles'] * marks)}",
        *[_MARK] * marks,
        f"partitioner = ContextPartitioner({inner}, [{', '.join(listed)}])",
    ]


def script_lines(backend: Backend, uses_torchao: bool = False) -> str:
    """All that the script needs, in the order in which it needs it.

    One that `uses_torchao` quantizes its model before it exports it.
    """
    target = backend.target
    lines = (uses_torchao and _torchao_lines(target)) or _override_lines(backend)
    used = [name for name in _CURES if any(f"{name}(" in line for line in lines)]
    if any(override.handles for override in target.overrides):
        used, lines = sorted([*used, "mark_handles"]), [_MARK, *lines]
    imports = [f"from opgap.cures import {', '.join(used)}"] if used else []
    if target.contiguous_inputs:
        lines = [_CONTIGUOUS, *lines]
    if target.rules != Rules():
        first, *marking, wrapping = partitioner_lines(backend)
        imports.append(first)
        lines = [*(line for line in marking if line not in lines), *lines, wrapping]
        if step := type(backend).with_own_partitioner:
            parameters = inspect.signature(step).parameters.values()
            names = (it.name for it in parameters if it.kind is it.POSITIONAL_OR_KEYWORD)
            lines += _assignment("edge", step, *names)
    lines += _option_lines(target)
    return "\n".join([*imports, *[_INITIALIZING] * target.initialize_buffers, *lines])


def _option_lines(target: Target) -> Iterator[str]:
    for name in target.skip_passes:
        yield f"# Take {name} out of the list of passes, or correct it."
    fuses = {"do_quant_fusion_and_const_prop": True} if target.overrides_an_embedding else {}
    for kind, use, options in (
        ("EdgeCompileConfig", "compile_config", target.edge_compile_config),
        ("ExecutorchBackendConfig", "config", target.backend_config.model_copy(update=fuses)),
    ):
        words = [argument_code(*it) for it in options.arguments().items()]
        initializes = use == "config" and target.initialize_buffers
        if given := ", ".join(
            words + ['passes=[InitializedMutableBufferPass([""])]'] * initializes
        ):
            where = "to_executorch" if use == "config" else "to_edge_transform_and_lower"
            yield f"from executorch.exir import {kind}"
            if "MemoryPlanningPass" in given:
                yield "from executorch.exir.passes import MemoryPlanningPass"
            yield f"{use} = {kind}({given})  # for {where}(), beside your other options"


def _torchao_lines(target: BackendTarget) -> list[str]:
    """Empty unless its overrides only give ways to whole layers."""
    ways = [it for it in target.overrides if it.ops != EVERY_OPERATOR]
    if not target.quantizes_only_layers or any(
        it.handles or it.use not in LAYER_WAYS for it in ways
    ):
        return []
    lines = [
        "import fnmatch",
        "import torch",
        "from torchao import quantization as ao",
        "# In place of your own quantization, on the float module that you export:",
        *_loading_lines(target, "model"),
    ]
    for override in ways:
        op, bits, group = LAYER_WAYS[override.use]
        shares = f"ao.PerGroup({group})" if group else "ao.PerAxis(0)"
        chosen = f"any(fnmatch.fnmatchcase(name, it) for it in {[*override.modules]})"
        if override.ops:
            fits = f" and layer.weight.shape[1] % {group} == 0" * bool(group)
            chosen = f"isinstance(layer, torch.nn.{op.title()}){fits}"
        lines += [
            f"way = ao.{CONFIGURATIONS[op]}(torch.int{bits}, {shares})",
            f"ao.quantize_(model, way, lambda layer, name: {chosen})",
        ]
    return lines + ["use_steps(model, steps)"] * bool(target.weights)


def _loading_lines(target: BackendTarget, module: str) -> Iterator[str]:
    if target.weights:
        call = f"load_weights({module}, {target.weights.file_name!r})  # Copy that file too."
        yield f"steps = {call}" if layer_ways_of(target) else call


def _override_lines(backend: Backend) -> list[str]:
    target, precisions = backend.target, backend.target.precision_overrides
    lines = [f"keep_in_float32(module, {chosen_by(it)!r})" for it in precisions if target.casts_to]
    lines += (f"rewrite(module, {chosen_by(it)!r}, {it.use!r})" for it in rewrites_of(target))
    has_steps = bool(target.weights and layer_ways_of(target))
    lines += _loading_lines(target, "module")
    lines += [_CALIBRATION] * bool(smoothed_by(target))
    lines += (f"smooth(module, {it!r}, calibration)" for it in smoothed_by(target))
    if ways := layer_ways_of(target):
        lines += [
            "quantize_layers(module, [",
            *(f"    {way!r}," for way in ways),
            f"]{', steps' * has_steps})",
        ]
    step, is_done = backend.steps.quantize_weights, target.quantizes_only_layers
    if step and precisions and not is_done:
        kept = " or ".join(f"{chosen_by(it)!r}(node)" for it in precisions)
        *definitions, call = _assignment("_", step, "module", f"keeps_float=lambda node: {kept}")
        lines += [*definitions, call.removeprefix("_ = ")]
    if lines:
        shapes = ", dynamic_shapes=shapes" * backend.is_dynamic
        again = f"program = torch.export.export(module, inputs{shapes})"
        note = "  # of the float model. Quantize nothing else." * is_done
        lines = [f"module = program.module(){note}", *lines, again]
    return (
        lines if step or is_done or not target.is_quantized else [*lines, *_quantizer_lines(target)]
    )


def _quantizer_lines(target: BackendTarget) -> Iterator[str]:
    precisions = target.precision_overrides
    if target.overrides and target.lowered_by:
        yield from target.own_quantizer_lines
    uses = dict.fromkeys(it.use for it in precisions if it.use in target.other_quantizers)
    names, source = {use: f"with_{use}" for use in uses}, StepSource()
    for use, name in names.items():
        if step := load_backend(target.using(use)).steps.quantizer:
            call = source.call(step)
            yield from (*filter(None, source.take().splitlines()), f"{name} = {call}")
    if pairs := [f"({chosen_by(it)!r}, {names.get(it.use)})" for it in precisions]:
        yield f"quantizer = MixedQuantizer(quantizer, [{', '.join(pairs)}])"
    if method := calibration_of(target):
        yield f"quantizer = Recalibrated(quantizer, {method!r})"


def _assignment(name: str, step: Step, *arguments: str) -> list[str]:
    source = StepSource()
    call = source.call(step, *arguments)
    return [*filter(None, source.take().splitlines()), f"{name} = {call}"]
