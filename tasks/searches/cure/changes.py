"""The single changes that a cure is made of, as a target's options and in words."""

import functools
import glob
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple, TypeVar

import yaml

from opgap.artifacts.report.wording import operators_text, short_op
from opgap.artifacts.tables.rows import HandleRow
from opgap.configs.lowering_options import NEEDED_OPTIONS
from opgap.configs.overrides import (
    CALIBRATIONS,
    EVERY_OPERATOR,
    FLOAT,
    HALF,
    LAYER_WAYS,
    REWRITES,
    SMOOTH,
    Override,
)
from opgap.configs.rules import Selection
from opgap.configs.targets import SCRIPT, BackendTarget, Target

CPU = "cpu"
INITIALIZE = "initialize_buffers"
CONTIGUOUS = "contiguous_inputs"
ONLY_LAYERS = "only_layers"
"""Everything starts in float, and only what other moves name is quantized."""
SKIP = "skip "
"""Followed by the name of a pass."""
_MOST_NAMED = 3
_OPTIONS = {option.name: option for option in NEEDED_OPTIONS}
_PHRASES = {
    **{name: f"Lower with {option.code}" for name, option in _OPTIONS.items()},
    INITIALIZE: "Store the initial values of mutable buffers",
    CONTIGUOUS: "Call .contiguous() on the model's inputs, for export and for every call",
    HALF: "Lower the whole model in fp16",
    ONLY_LAYERS: "Leave everything in float32, but for these layers",
    "min_max": "Calibrate each range to its least and greatest value",
    "percentile": "Calibrate each range to all but the outer 0.01% of its values",
    "least_error": "Calibrate each range to the least squared error",
    SMOOTH: "Move the outliers of the inputs of {} into the weights, as SmoothQuant does",
    **{
        name: f"Give {{}} {way.bits}-bit weights"
        + f" in groups of {way.group}" * bool(way.group)
        + " and a scale for each token's input" * (way.op == "linear")
        for name, way in LAYER_WAYS.items()
    },
    CPU: "Keep {} on the CPU",
    FLOAT: "Leave {} in float32",
    "identity": "Write {} with other operators",
    "decomposed": "Decompose {}",
    "contiguous": "Make the inputs of {} contiguous",
    "float64": "Compute {} in float64",
}


TargetT = TypeVar("TargetT", bound=Target)


class Move(NamedTuple):
    way: str
    handles: tuple[int, ...]
    """Empty for every operator."""


def with_moves(taken: Sequence[Move], further: Sequence[Move]) -> tuple[Move, ...]:
    """An operator has one rewrite at a time."""
    rewritten = {move.handles for move in further if move.way in REWRITES}
    kept = (move for move in taken if not (move.way in REWRITES and move.handles in rewritten))
    return tuple(dict.fromkeys([*kept, *further]))


def amend(
    target: TargetT,
    moves: Sequence[Move],
    operators: Mapping[int, HandleRow],
    models: tuple[str, ...],
    float_needs_cpu: bool,
) -> TargetT:
    by_way = _by_way(moves)
    for way in [*by_way]:
        if update := _setting(target, way):
            target = target.model_copy(update=update)
            del by_way[way]
    if float_needs_cpu and FLOAT in by_way:
        by_way[CPU] = sorted({*by_way.get(CPU, []), *by_way[FLOAT]})
    chosen = {
        way: {**_selection(handles, operators), "models": models} for way, handles in by_way.items()
    }
    on_cpu = [Selection(**chosen.pop(CPU))] if CPU in chosen else []
    rules = target.rules.model_copy(update={"keep_on_cpu": (*target.rules.keep_on_cpu, *on_cpu)})
    overrides = (
        Override(**selection, use=FLOAT if way == ONLY_LAYERS else way)
        for way, selection in chosen.items()
    )
    return target.model_copy(update={"rules": rules, "overrides": (*target.overrides, *overrides)})


def _setting(target: Target, way: str) -> dict[str, Any]:
    """Empty for a way that applies to chosen operators."""
    if way.startswith(SKIP):
        return {"skip_passes": tuple(dict.fromkeys([*target.skip_passes, way.removeprefix(SKIP)]))}
    if option := _OPTIONS.get(way):
        section = getattr(target, option.section)
        return {option.section: section.model_copy(update={way.lstrip("_"): option.value})}
    return {way: True} if way in (INITIALIZE, CONTIGUOUS) else {}


def describe_moves(
    target: BackendTarget, moves: Sequence[Move], operators: Mapping[int, HandleRow]
) -> tuple[str, ...]:
    return tuple(
        f"Leave out the pass {way.removeprefix(SKIP)}."
        if way.startswith(SKIP)
        else (_PHRASES.get(way) or target.other_quantizers[way].phrase).format(
            _named([operators[it] for it in handles])
        )
        + "."
        for way, handles in _by_way(moves).items()
    )


def _named(rows: Sequence[HandleRow]) -> str:
    """The lines to paste name every one of many."""
    computing = [row for row in rows if row.is_compute]
    if len(computing) <= _MOST_NAMED:
        return operators_text(rows) if rows else "every operator"
    kinds = ", ".join(dict.fromkeys(short_op(row.op) for row in computing))
    return f"{len(computing)} operators ({kinds})"


def summarize_moves(moves: Sequence[Move], operators: Mapping[int, HandleRow]) -> str:
    """As in '30 × 8da8w, 2 × embedding_int8'."""
    counts = {
        way: sum(operators[it].is_compute for it in handles) or len(handles)
        for way, handles in _by_way(moves).items()
        if way != ONLY_LAYERS
    }
    parts = [f"{count} × {way}" if count else way for way, count in counts.items()]
    return ", ".join(parts) or (FLOAT if moves else "as it was")


def sweep_lines(target: Target) -> str:
    """The target as an item of a sweep file's `targets`."""
    if target.lowered_by == SCRIPT:
        return ""
    hidden: Any = {"rules": {"import_path"}, "import_path": True, "lowered_by": True}
    fields = target.model_dump(mode="json", exclude_defaults=True, exclude=hidden)
    if target.name == f"{target.backend}-{target.precision}":
        del fields["name"]
    text = yaml.safe_dump(
        [fields], sort_keys=False, default_flow_style=None, allow_unicode=True, width=96
    )
    return text.rstrip()


def _by_way(moves: Sequence[Move]) -> dict[str, list[int]]:
    """Float after the finer quantizers, since the last override that matches counts."""
    handles: dict[str, set[int]] = defaultdict(set)
    for move in moves:
        handles[move.way].update(move.handles)
    everywhere = {move.way for move in moves if not move.handles}
    finer = [way for way in handles if way not in _PHRASES]
    first = (*_OPTIONS, INITIALIZE, CONTIGUOUS, *REWRITES, HALF, *CALIBRATIONS, ONLY_LAYERS, SMOOTH)
    order = [way for way in (*first, *finer, *LAYER_WAYS, FLOAT, CPU) if way in handles]
    return {way: [] if way in everywhere else sorted(handles[way]) for way in order}


def _selection(handles: Sequence[int], operators: Mapping[int, HandleRow]) -> dict[str, Any]:
    """By module where that means the same, since handles shift when the model is edited."""
    if not handles:
        return {"ops": EVERY_OPERATOR}

    chosen = {*handles}
    others = {
        row.module for row in operators.values() if row.debug_handle not in chosen or row.branch
    }

    @functools.cache
    def is_whole(pattern: str) -> bool:
        return bool(pattern) and not any(fnmatchcase(f"{it}.", f"{pattern}.*") for it in others)

    own = {handle: glob.escape(operators[handle].module) for handle in handles}
    alike = defaultdict(set)
    for module in filter(is_whole, own.values()):
        alike[re.sub(r"(?<=\.)\d+(?=\.)", "*", module)].add(module)
    modules = [
        name
        for pattern, each in alike.items()
        for name in ([pattern] if len(each) > 1 and is_whole(pattern) else sorted(each))
    ]
    return {"modules": tuple(modules), "handles": tuple(it for it in own if not is_whole(own[it]))}
