"""A language model's error by layer, and what kind of error it is."""

import contextlib
import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from statistics import fmean

from opgap.artifacts.facts import TOKENS
from opgap.artifacts.report.calls import LayerGap, StateGap, TokenFault
from opgap.artifacts.report.schema import Culprit
from opgap.artifacts.tables.rows import HandleRow
from opgap.tasks.engine.blame.effects import Finding
from opgap.tasks.engine.blame.injecting import each_with_errors
from opgap.tasks.engine.blame.survey import Survey
from opgap.tasks.engine.compare.evidence import CallTensors, Deviation
from opgap.tasks.engine.compare.groups import Group
from opgap.tasks.engine.compare.measuring import Measurement
from opgap.tasks.engine.compare.tokens import compare_logits
from opgap.tasks.engine.compare.verdict import Judgement
from opgap.tasks.graphs.evaluation import CANNOT_COMPUTE
from opgap.tasks.graphs.forks import map_in_forks

_LAYER = re.compile(r"(?:[^.]+\.)*?\d+(?=\.|$)")
_POSITIONAL = re.compile(r"rotary|rope|pos(ition)?s?_emb|embed_pos|wpe", re.IGNORECASE)
_MOST_RUNS, _MOST_TOKENS = 4, 64
_Layers = Mapping[str, Mapping[Group, Measurement]]
_BY_CAUSE: dict[str, TokenFault] = {"export": "export", "interaction": "unknown"}


def _layer_of(module: str) -> str:
    """As in 'model.layers.3'. What is in no numbered layer stands for itself."""
    return found[0] if (found := _LAYER.match(module)) else module


def rank_layers(survey: Survey) -> list[LayerGap]:
    """The most harmful first. Its precision and its faults add up to a layer's harm."""
    facts = survey.verdict.facts
    assert facts.prompts is not None
    members: dict[str, dict[Group, Measurement]] = defaultdict(dict)
    decoding = {}
    for group, total in survey.measured.items():
        if not group.writes:
            row = survey.case.by_handle[group.tap.debug_handle]
            method = f"{row.method}: " * (len(facts.interfaces) > 1)
            name = method + (_layer_of(row.module) or "(root)")
            members[name][group] = total
            if group.tap.method == facts.prompts.decoder:
                decoding[name] = members[name]
    harms = _harms(survey, decoding)
    layers = [
        LayerGap(name=name, sqnr_db=levels[-1], harm_kl=harms.get(name))
        for name, own in members.items()
        if name in harms or _LAYER.match(name.rpartition(" ")[2])
        if (levels := [it.accumulated.sqnr_db for it in own.values() if it.accumulated])
    ]
    return sorted(layers, key=lambda it: -(it.harm_kl or 0))


def weighed_as_layers(survey: Survey, findings: Sequence[Finding]) -> list[Finding]:
    """With the KL that each would have as a layer of its own, and in that order."""
    measured = survey.measured
    alone = {
        str(at): {it.suspect.group: measured[it.suspect.group]}
        for at, it in enumerate(findings)
        if it.kl is not None
    }
    harms = _harms(survey, alone) if alone else {}
    weighed = (replace(it, kl=harms.get(str(at), it.kl)) for at, it in enumerate(findings))
    return sorted(weighed, key=lambda it: it.rank) if harms else [*findings]


def _harms(survey: Survey, layers: _Layers) -> dict[str, float]:
    harms = _harm_of_precision(survey, layers)
    for name, kl in _harm_of_faults(survey, layers):
        harms[name] = harms.get(name, 0) + kl
    return harms


def _harm_of_precision(survey: Survey, layers: _Layers) -> dict[str, float]:
    """On the generated tokens, taken together so that each trial is one forward pass for many."""
    rounded = {
        name: groups
        for name, own in layers.items()
        if (groups := [it for it, total in own.items() if total.loses_precision])
    }

    def kls(run: tuple[int, range]) -> list[tuple[str, float]]:
        tensors = survey.tensors_of(run[0]).joined(run[1])
        return [*_kl_of_each(tensors, rounded, tensors.quantization, len(run[1]))]

    found: dict[str, list[float]] = defaultdict(list)
    runs = [*itertools.islice(_runs_of_tokens(survey.verdict), _MOST_RUNS if rounded else 0)]
    for (_, calls), own in zip(runs, map_in_forks(kls, runs, survey.case.processes), strict=True):
        for name, kl in own:
            found[name] += [kl] * len(calls)
    return {name: fmean(each) for name, each in found.items()}


def _harm_of_faults(survey: Survey, layers: _Layers) -> Iterator[tuple[str, float]]:
    """At each layer's worst call, since only the device has them."""
    for name, own in layers.items():
        faults = {group: total for group, total in own.items() if total.is_fault}
        if first := min(faults.values(), key=lambda it: it.own_db, default=None):
            tensors = survey.tensors_of(first.sample).at(first.call)
            yield from _kl_of_each(tensors, {name: faults}, tensors.local)


def _runs_of_tokens(verdict: Judgement) -> Iterator[tuple[int, range]]:
    """Each sample's calls to take as one."""
    facts, prompts = verdict.facts, verdict.facts.prompts
    assert prompts is not None
    # In PyTorch a dynamic program takes more than its longest prompt, and a static one a token.
    is_dynamic = bool(facts.interfaces[prompts.decoder].traced.get(TOKENS))
    for number, made in verdict.calls.items():
        first = prompts.first_calls[number]
        calls = range(first, len(made))[:_MOST_TOKENS]
        if calls:
            yield number, calls if is_dynamic else calls[-1:]


def _kl_of_each(
    tensors: CallTensors,
    layers: Mapping[str, Iterable[Group]],
    error: Callable[[Group], Deviation | None],
    last: int = 0,
) -> Iterator[tuple[str, float]]:
    """Of the `last` positions, or of all. No figure if the float model cannot run on."""

    def changes(group: Group) -> list[Deviation | None]:
        return [error(group)]

    try:
        right = tensors.outputs[0].flatten(0, -2)[-last:]
    except CANNOT_COMPUTE:
        return
    trials = [{it: partial(changes, it) for it in groups} for groups in layers.values()]
    for name, trial in zip(layers, each_with_errors(tensors, trials, True), strict=True):
        with contextlib.suppress(*CANNOT_COMPUTE):
            yield name, compare_logits(right, trial.outputs()[0].flatten(0, -2)[-last:]).kl


def diagnose(
    culprits: Sequence[Culprit], state: Sequence[StateGap], operators: Sequence[HandleRow]
) -> TokenFault:
    writes = (row for row in operators if row.writes)
    into_state = {it for row in writes for it in (row.debug_handle, *row.input_handles)}
    broken = [it for it in culprits if it.cause != "quantization" or it.saturates]
    spoils_state = any(into_state.intersection(it.handles) for it in broken)
    if spoils_state or any(gap.misplaced for gap in state):
        return "cache"
    if any(_POSITIONAL.search(f"{it.modules} {it.source.rpartition(': ')[2]}") for it in broken):
        return "position"
    if faults := [it for it in culprits if it.cause != "quantization"]:
        return _BY_CAUSE.get(faults[0].cause, "operator")
    return "noise" if culprits else "unknown"
