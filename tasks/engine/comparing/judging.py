"""Compares the outputs of a program, or of a simulation, with eager PyTorch's."""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import torch

from opgap.artifacts.facts import Decision, ModelFacts
from opgap.artifacts.files import EAGER_OUTPUTS
from opgap.artifacts.records import Replay
from opgap.artifacts.tables.tensors import TensorReader
from opgap.configs.metrics import Criteria, Metric
from opgap.tasks.engine.comparing.verdict import CallGap, Judgement
from opgap.tasks.engine.errors import ModelError
from opgap.tasks.engine.metrics import measure
from opgap.tasks.engine.scoring.scorer import Outputs, Scorer
from opgap.tasks.engine.tokens import compare_logits
from opgap.tasks.graphs.samples import ModelData
from opgap.tasks.graphs.tensors import read_sequence

Pairs = Iterable[tuple[Outputs, Outputs]]
"""The float model's outputs and the other's, for each call of a sample."""


def judge(model: ModelData, replay: Replay, outputs: Path, criteria: Criteria) -> Judgement:
    texts = {it.sample: (it.reference_result, it.device_result) for it in replay.free_runs}
    with model.read(EAGER_OUTPUTS) as eager, TensorReader(outputs) as shipped:
        samples = (
            (it, _stored(model, it, eager, shipped, replay.cut_short.get(it)))
            for it in replay.samples_of(model.facts)
        )
        return judge_outputs(model, samples, criteria, texts)


def judge_outputs(
    model: ModelData,
    samples: Iterable[tuple[int, Pairs]],
    criteria: Criteria,
    texts: Mapping[int, tuple[str, str]] = {},
) -> Judgement:
    """A sample with a negative number is none of the test samples."""
    facts, calls = model.facts, dict[int, list[CallGap]]()
    with contextlib.ExitStack() as files:
        scorer = model.scoring and files.enter_context(
            Scorer(model, criteria.metrics, model.scoring)
        )
        for number, pairs in samples:
            methods, scored, calls[number] = facts.calls_of(max(number, 0)), [], []
            is_scored = bool(scorer) and _is_scored(facts, number)
            for turn, pair in enumerate(pairs):
                is_token = bool(facts.prompts and turn >= facts.prompts.first_calls[number])
                own = facts.interfaces[methods[turn]].decisions * (not criteria.precision.is_full)
                gap = _compare_call(methods[turn], *pair, own, is_token)
                is_covered = is_scored and bool(facts.prompts or not turn)
                calls[number].append(
                    replace(gap, is_scored=is_covered, is_resized=number >= facts.given_samples)
                )
                scored += [pair] if is_scored and (is_token or not turn) else []
            if scorer and is_scored:
                _score(scorer, model, number, scored, texts.get(number))
        scores, flips = ([*scorer.scores()], scorer.flips) if scorer else ((), ())
    return Judgement(facts, criteria, calls, scores, flips)


def check_metrics(
    model: ModelData, metrics: Mapping[str, Metric], path_of: Callable[[str], Path]
) -> None:
    """On the float model alone, for the errors that they would raise."""
    with model.read(EAGER_OUTPUTS) as eager, Scorer(model, metrics, path_of) as scorer:
        for number in (it for it in model.facts.samples_at(None) if _is_scored(model.facts, it)):
            calls = _stored(model, number, eager, eager, None if model.facts.prompts else 1)
            _score(scorer, model, number, [*calls], None)
        for score in scorer.scores():
            if math.isnan(score.reference):
                raise ModelError(f"{score.name} is NaN for the float model. Check the labels.")


def _is_scored(facts: ModelFacts, sample: int) -> bool:
    """A drive may start with another method than the first."""
    return 0 <= sample < facts.given_samples and facts.calls_of(sample)[0] == facts.first_method


def _compare_call(
    method: str, right: Outputs, wrong: Outputs, decisions: Sequence[Decision], is_token: bool
) -> CallGap:
    return CallGap(
        method,
        [measure(*pair) for pair in zip(right, wrong, strict=True)],
        compare_logits(right[0][:, -1], wrong[0][:, -1]) if is_token else None,
        {it.output: _agreeing(it, right[it.output], wrong[it.output]) for it in decisions},
    )


def _stored(
    model: ModelData, sample: int, eager: TensorReader, other: TensorReader, most: int | None
) -> Iterator[tuple[Outputs, Outputs]]:
    for call in range(len(model.facts.calls_of(sample)[:most])):
        yield (
            read_sequence(eager, "output", sample, call),
            read_sequence(other, "output", sample, call),
        )


def _score(
    scorer: Scorer,
    model: ModelData,
    sample: int,
    pairs: Sequence[tuple[Outputs, Outputs]],
    texts: tuple[str, str] | None,
) -> None:
    """`pairs` start with the first call, and end with those that generate."""
    if prompts := model.facts.prompts:
        count = len(model.facts.calls_of(sample)) - prompts.first_calls[sample]
        sides = zip(*pairs[-count:], strict=True)
        right, wrong = ([torch.stack([it[0][:, -1] for it in side], 1)] for side in sides)
        scorer.add(sample, right, wrong, texts)
    else:
        scorer.add(sample, *pairs[0])


def _agreeing(decision: Decision, right: torch.Tensor, wrong: torch.Tensor) -> tuple[int, int]:
    if right.shape != wrong.shape:
        return 0, right.numel()
    if right.dtype is torch.bool:
        # Of a sparse mask, a device that sets nothing would get nearly all right.
        return int((right & wrong.bool()).sum()), int((right | wrong.bool()).sum())
    if decision.unordered_axis is None or not right.numel():
        return int((right == wrong).sum()), right.numel()
    right, wrong = (it.movedim(decision.unordered_axis, -1) for it in (right, wrong))
    rows = zip(*(it.reshape(-1, right.shape[-1]) for it in (right, wrong)), strict=True)
    return sum(int(torch.isin(*pair).sum()) for pair in rows), right.numel()
