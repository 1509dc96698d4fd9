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
from opgap.configs.backend_target import BackendTarget
from opgap.configs.overrides import (
    EVERY_OPERATOR,
    FLOAT,
    LAYER_WAYS,
    REWRITES,
    WEIGHTS,
    Override,
)
from opgap.configs.rules import Selection
from opgap.configs.targets import SCRIPT, Target
from opgap.tasks.searches.cure.ways import CPU, ONLY_LAYERS, ways_among, weights_in

_MOST_NAMED = 3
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
    given, by_way = _by_way(moves), dict[str, list[int]]()
    for name, way in ways_among(given, target):
        if way.setting:
            target = target.model_copy(update=way.setting(target))
        else:
            by_way[name] = given[name]
    if float_needs_cpu and FLOAT in by_way:
        by_way[CPU] = sorted({*by_way.get(CPU, []), *by_way[FLOAT]})
    chosen = {
        way: {**_selection(way, handles, operators), "models": models}
        for way, handles in by_way.items()
    }
    on_cpu = [Selection(**chosen.pop(CPU))] if CPU in chosen else []
    rules = target.rules.model_copy(update={"keep_on_cpu": (*target.rules.keep_on_cpu, *on_cpu)})
    overrides = (
        Override(**selection, use=WEIGHTS, stored=entry)
        if (entry := weights_in(way))
        else Override(**selection, use=FLOAT if way == ONLY_LAYERS else way)
        for way, selection in chosen.items()
    )
    return target.model_copy(update={"rules": rules, "overrides": (*target.overrides, *overrides)})


def describe_moves(
    target: BackendTarget, moves: Sequence[Move], operators: Mapping[int, HandleRow]
) -> tuple[str, ...]:
    named = {way: _named([operators[it] for it in own]) for way, own in _by_way(moves).items()}
    whole = (way for way, own in _by_way(moves).items() if way in LAYER_WAYS and not own)
    named |= {way: f"every {LAYER_WAYS[way].op} layer" for way in whole}
    return tuple(f"{way.phrase.format(named[name])}." for name, way in ways_among(named, target))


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
        "tuned weights" if weights_in(way) else way: sum(operators[it].is_compute for it in handles)
        or len(handles)
        for way, handles in _by_way(moves).items()
        if way != ONLY_LAYERS
    }
    parts = [f"{count} × {way}" if count else way for way, count in counts.items()]
    return ", ".join(parts) or (FLOAT if moves else "as it was")


def sweep_lines(target: Target) -> str:
    """The target as an item of a sweep file's `targets`."""
    if target.lowered_by == SCRIPT:
        return ""
    target = target.crossed_with(None)
    hidden: Any = {
        "runs_in": True,
        "cpu": True,
        "rules": {"import_path"},
        "import_path": True,
        "lowered_by": True,
    }
    fields = target.model_dump(mode="json", exclude_defaults=True, exclude=hidden)
    for written, override in zip(fields.get("overrides", ()), target.overrides, strict=True):
        if written.pop("stored", None):
            written["file"] = override.file_name
    if target.name == f"{target.backend}-{target.precision}":
        del fields["name"]
    fields |= {"device": {"environment": target.runs_in}} if target.runs_in else {}
    fields |= {"device": {"cpu": target.cpu}} if target.cpu else {}
    text = yaml.safe_dump(
        [fields], sort_keys=False, default_flow_style=None, allow_unicode=True, width=96
    )
    return text.rstrip()


def _by_way(moves: Sequence[Move]) -> dict[str, list[int]]:
    handles: dict[str, set[int]] = defaultdict(set)
    for move in moves:
        handles[move.way].update(move.handles)
    everywhere = {move.way for move in moves if not move.handles}
    return {way: [] if way in everywhere else sorted(own) for way, own in handles.items()}


def _selection(
    way: str, handles: Sequence[int], operators: Mapping[int, HandleRow]
) -> dict[str, Any]:
    """By module where that means the same, since handles shift when the model is edited."""
    if not handles:
        return {"ops": (LAYER_WAYS[way].op,) if way in LAYER_WAYS else EVERY_OPERATOR}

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
