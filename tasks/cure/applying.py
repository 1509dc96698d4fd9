"""Applies a target's overrides: to its program, its quantizer, and a user's own script."""

from collections.abc import Sequence
from typing import Any

from torch.export import ExportedProgram
from torchao.quantization.pt2e.quantizer import Quantizer

from opgap.artifacts.store import Store
from opgap.configs.overrides import FLOAT, REWRITES, Override
from opgap.configs.rules import Rules
from opgap.configs.targets import Target
from opgap.tasks.backends.base import Backend, load_backend
from opgap.tasks.backends.recipe import INITIALIZING, INITIALIZING_IMPORTS
from opgap.tasks.cure.precision import MixedQuantizer, keep_in_float32
from opgap.tasks.cure.rewrites import rewrite
from opgap.tasks.graphs.operators import call_nodes
from opgap.tasks.graphs.saving import export_again
from opgap.tasks.partition.configured import recipe
from opgap.tasks.partition.context.rules import Operators

_MARK = "mark_handles(program)  # right after torch.export.export()"


def overridden(
    program: ExportedProgram, target: Target, example: tuple[Any, ...]
) -> ExportedProgram:
    """With the overrides that change the graph itself."""
    rewrites, widened = _rewrites(target), _precisions(target) if target.casts_to_half else []
    if not (rewrites or widened):
        return program
    module = program.module(check_guards=False)
    if widened:
        keep_in_float32(module, lambda node: any(_chosen(it)(node) for it in widened))
    for override in rewrites:
        rewrite(module, _chosen(override), override.use)
    return export_again(module, program, example)


def quantizer_for(backend: Backend) -> Quantizer:
    target = backend.target
    others = {
        use: None if use == FLOAT else load_backend(target.using(use)).quantizer()
        for use in {override.use for override in _precisions(target)}
    }
    exceptions = [(_chosen(override), others[override.use]) for override in _precisions(target)]
    return MixedQuantizer(backend.quantizer(), exceptions) if exceptions else backend.quantizer()


def unmatched_overrides(program: ExportedProgram, target: Target) -> list[str]:
    nodes, unmatched = list(call_nodes(program.graph_module)), []
    for chosen in map(_chosen, target.overrides):
        matched = {text for node in nodes for text in chosen.selectors_matching(node)}
        unmatched += [text for text in chosen.selectors() if text not in matched]
    return unmatched


def script_lines(store: Store, target: Target, is_dynamic: bool) -> str:
    """What a user's own export script needs, in the order in which it needs it."""
    lines = [_MARK] if any(override.handles for override in target.overrides) else []
    precisions = _precisions(target)
    changes = [f"rewrite(module, {_chosen(it)!r}, {it.use!r})" for it in _rewrites(target)]
    if target.casts_to_half:
        changes[:0] = (f"keep_in_float32(module, {_chosen(it)!r})" for it in precisions)
    if changes:
        again = (
            f"program = torch.export.export(module, inputs{', dynamic_shapes=shapes' * is_dynamic})"
        )
        lines += ["module = program.module()", *changes, again]
    if target.is_quantized and precisions:
        lines += _quantizer_lines(target, precisions)
    used = [name for name in _PUBLIC if any(f"{name}(" in line for line in lines)]
    imports = [f"from opgap.cures import {', '.join(used)}"] if used else []
    if target.rules != Rules():
        backend = load_backend(target, is_dynamic=is_dynamic)
        first, *rest = recipe(target.rules, backend.partitioner_code()).splitlines()
        imports.append(first)
        marking = [line for line in rest[:-1] if line not in lines]
        lines = [*marking, *lines, rest[-1], *backend.recipe().own_partitioner.splitlines()]
    if target.initialize_buffers:
        imports += INITIALIZING_IMPORTS
        lines.append(f"config = {INITIALIZING}  # for to_executorch()")
    return "\n".join([*imports, *lines])


_PUBLIC = ("MixedQuantizer", "Operators", "keep_in_float32", "mark_handles", "rewrite")


def _quantizer_lines(target: Target, precisions: Sequence[Override]) -> list[str]:
    lines = []
    for use in {override.use for override in precisions} - {FLOAT}:
        making = load_backend(target.using(use)).recipe().quantizer.splitlines()
        lines += [f"finer{line.removeprefix('quantizer')}" for line in making]
    pairs = (f"({_chosen(it)!r}, {'None' if it.use == FLOAT else 'finer'})" for it in precisions)
    return [*lines, f"quantizer = MixedQuantizer(quantizer, [{', '.join(pairs)}])"]


def _rewrites(target: Target) -> list[Override]:
    return [override for override in target.overrides if override.use in REWRITES]


def _precisions(target: Target) -> list[Override]:
    return [override for override in target.overrides if override.use not in REWRITES]


def _chosen(override: Override) -> Operators:
    return Operators(ops=override.ops, modules=override.modules, handles=override.handles)
