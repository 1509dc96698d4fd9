"""Which calls have their operators' tensors stored. Those of all would not fit into memory."""

import numpy as np

from opgap.artifacts.facts import ModelFacts
from opgap.tasks.engine.compare.verdict import Judgement

_ALL_UP_TO = 16
_FIRST_OF_EACH_METHOD = 2
_LEAST_KL = 1e-12


def usual_calls(facts: ModelFacts, sample: int) -> set[int]:
    """Those that every target of the model taps."""
    methods = facts.calls_of(sample)
    is_sparing = facts.prompts or facts.has_large_outputs
    # The first sample is the script's example, which may be all zeros.
    first = facts.own_samples if facts.inputs.added_samples else 0
    if (is_sparing and sample != first) or not facts.is_usually_tapped(sample):
        return set()
    if len(methods) <= _ALL_UP_TO and not is_sparing:
        return {*range(len(methods))}
    chosen = {len(methods) - 1}
    for method in {*methods}:
        chosen.update([at for at, it in enumerate(methods) if it == method][:_FIRST_OF_EACH_METHOD])
    return chosen


def samples_to_tap(verdict: Judgement) -> list[int]:
    """Of many, a few and the worst."""
    is_usual, worst = verdict.facts.is_usually_tapped, verdict.inspected_samples
    return [sample for sample in verdict.calls if is_usual(sample) or sample in worst]


def calls_to_tap(verdict: Judgement) -> dict[int, set[int]]:
    """The usual ones, and those at which this target goes wrong."""
    chosen = {
        sample: {turn for turn in usual_calls(verdict.facts, sample) if turn < len(calls)}
        for sample, calls in verdict.calls.items()
    }
    for sample in verdict.inspected_samples:
        chosen[sample].update(verdict.first_failing_calls(sample) or [0] * (not chosen[sample]))
        tokens = {at: it.token.kl for at, it in enumerate(verdict.calls[sample]) if it.token}
        if tokens:
            chosen[sample] |= {max(tokens, key=tokens.__getitem__), _onset(tokens)}
    return chosen


def _onset(kl_by_call: dict[int, float]) -> int:
    """The call that best parts a lower level of KL from a higher one after it."""
    levels = np.log(np.clip([*kl_by_call.values()], _LEAST_KL, 1 / _LEAST_KL))
    return [*kl_by_call][(int(np.argmin(np.cumsum(levels - levels.mean()))) + 1) % len(levels)]
