"""The single changes that a cure is made of, as a target's options and in words."""

import glob
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import yaml

from opgap.artifacts.report.wording import operators_text
from opgap.artifacts.tables.rows import HandleRow
from opgap.configs.lowering_options import NEEDED_OPTIONS
from opgap.configs.overrides import FLOAT, REWRITES, Override
from opgap.configs.rules import Selection
from opgap.configs.targets import SCRIPT, BackendTarget, Target

CPU = "cpu"
INITIALIZE = "initialize_buffers"
SKIP = "skip "
"""Followed by the name of a pass."""
_OPTIONS = {option.name: option for option in NEEDED_OPTIONS}
_PHRASES = {
    **{name: f"Lower with {option.code}" for name, option in _OPTIONS.items()},
    INITIALIZE: "Store the initial values of mutable buffers",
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
    overrides = (Override(**selection, use=way) for way, selection in chosen.items())
    return target.model_copy(update={"rules": rules, "overrides": (*target.overrides, *overrides)})


def _setting(target: Target, way: str) -> dict[str, Any]:
    """Empty for a way that applies to chosen operators."""
    if way.startswith(SKIP):
        return {"skip_passes": tuple(dict.fromkeys([*target.skip_passes, way.removeprefix(SKIP)]))}
    if option := _OPTIONS.get(way):
        section = getattr(target, option.section)
        return {option.section: section.model_copy(update={way.lstrip("_"): option.value})}
    return {INITIALIZE: True} if way == INITIALIZE else {}


def describe_moves(
    target: BackendTarget, moves: Sequence[Move], operators: Mapping[int, HandleRow]
) -> tuple[str, ...]:
    return tuple(
        f"Leave out the pass {way.removeprefix(SKIP)}."
        if way.startswith(SKIP)
        else (_PHRASES.get(way) or target.finer[way].phrase).format(
            operators_text([operators[it] for it in handles]) if handles else "every operator"
        )
        + "."
        for way, handles in _by_way(moves).items()
    )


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
    order = [
        way for way in (*_OPTIONS, INITIALIZE, *REWRITES, *finer, FLOAT, CPU) if way in handles
    ]
    return {way: [] if way in everywhere else sorted(handles[way]) for way in order}


def _selection(handles: Sequence[int], operators: Mapping[int, HandleRow]) -> dict[str, Any]:
    """By module where that means the same, since handles shift when the model is edited."""
    if not handles:
        return {"ops": ("*",)}

    def is_whole(module: str) -> bool:
        inside = (row for row in operators.values() if f"{row.module}.".startswith(f"{module}."))
        return bool(module) and all(
            row.debug_handle in handles and not row.branch for row in inside
        )

    modules = [*filter(is_whole, dict.fromkeys(operators[handle].module for handle in handles))]
    rest = tuple(handle for handle in handles if operators[handle].module not in modules)
    return {"modules": tuple(map(glob.escape, modules)), "handles": rest}
