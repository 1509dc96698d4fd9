"""A language model's error by layer, and what kind of error it is."""

import contextlib
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean

from opgap.artifacts.report.schema import Culprit, LayerGap, StateGap, TokenFault
from opgap.artifacts.tables.rows import HandleRow
from opgap.tasks.engine.blame.effects import ByCall, Suspect, with_errors
from opgap.tasks.engine.comparing.course import Course
from opgap.tasks.engine.comparing.groups import Group
from opgap.tasks.engine.comparing.measuring import Measurement
from opgap.tasks.engine.comparing.tokens import compare_logits

_LAYER = re.compile(r"(?:[^.]+\.)*?\d+(?=\.|$)")
_POSITIONAL = re.compile(r"rotary|rope|pos(ition)?s?_emb|embed_pos|wpe", re.IGNORECASE)
_ENOUGH_POSITIONS = 16
_BY_CAUSE: dict[str, TokenFault] = {"export": "export", "interaction": "unknown"}


def layer_of(module: str) -> str:
    """As in 'model.layers.3'. What is in no numbered layer stands for itself."""
    return found[0] if (found := _LAYER.match(module)) else module


def rank_layers(
    course: Course,
    measured: ByCall,
    totals: Mapping[Group, Measurement | str],
    operators: Mapping[int, HandleRow],
) -> list[LayerGap]:
    """The most harmful first. The harm of a layer is measured on the sample's longest calls."""

    def layer(group: Group) -> str:
        row = operators[group.tap.debug_handle]
        return f"{row.method}: " * (len(course.facts.interfaces) > 1) + (
            layer_of(row.module) or "(root)"
        )

    last = {
        layer(group): total.accumulated
        for group, total in totals.items()
        if isinstance(total, Measurement) and total.accumulated and not group.writes
        if group.dtype.is_floating_point or group.tap.scale
    }
    harms: dict[str, list[tuple[float, int]]] = defaultdict(list)
    for call, positions in _longest_calls(course, measured):
        suspects: dict[str, list[Suspect]] = defaultdict(list)
        for group, it in measured[call].items():
            if it.is_fault or (it.quantization and not it.quantization.is_exact):
                suspects[layer(group)].append(
                    Suspect(group, it, course.number, it.is_fault, (call,))
                )
        for name, own in suspects.items():
            with contextlib.suppress(RuntimeError, IndexError, ValueError):
                logits = with_errors(course, own, call).outputs()[0]
                harms[name].append(
                    (compare_logits(course.at(call).outputs[0], logits).kl, positions)
                )
    layers = [
        LayerGap(
            name=name,
            sqnr_db=gap.sqnr_db,
            harm_kl=fmean(*zip(*harms[name], strict=True)) if harms[name] else None,
        )
        for name, gap in last.items()
        if harms[name] or _LAYER.match(name.rpartition(" ")[2])
    ]
    return sorted(layers, key=lambda it: -(it.harm_kl or 0))


def _longest_calls(course: Course, measured: ByCall) -> Iterator[tuple[int, int]]:
    assert course.facts.prompts is not None
    own = [call for call in measured if course.methods[call] == course.facts.prompts.decoder]
    lengths = {call: course.at(call).outputs[0].shape[1] for call in own}
    total = 0
    for call in sorted(own, key=lambda call: (-lengths[call], -call)):
        is_faulty = any(it.is_fault for it in measured[call].values())
        if total < _ENOUGH_POSITIONS or is_faulty:
            yield call, lengths[call]
            total += lengths[call]


def diagnose(
    culprits: Sequence[Culprit],
    state: Sequence[StateGap],
    operators: Mapping[int, HandleRow],
) -> TokenFault:
    into_state = {
        it
        for row in operators.values()
        if row.writes
        for it in (row.debug_handle, *row.input_handles)
    }
    broken = [it for it in culprits if it.cause != "quantization" or it.saturates]
    if any(gap.misplaced for gap in state) or any(
        into_state.intersection(it.handles) for it in broken
    ):
        return "cache"
    if any(_POSITIONAL.search(f"{it.modules} {it.source.rpartition(': ')[2]}") for it in broken):
        return "position"
    if faults := [it for it in culprits if it.cause != "quantization"]:
        return _BY_CAUSE.get(faults[0].cause, "operator")
    return "noise" if culprits else "unknown"
