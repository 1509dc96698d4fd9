"""Compares the outputs of a program, or of a simulation, with eager PyTorch's."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from opgap.artifacts.facts import Decision, ModelFacts
from opgap.artifacts.files import EAGER_OUTPUTS, REFERENCE
from opgap.artifacts.records import Replay
from opgap.artifacts.tables.tensors import TensorKey, TensorReader
from opgap.configs.metrics import Criteria
from opgap.tasks.engine.compare.agreement import Agreement, sure_choices
from opgap.tasks.engine.compare.channels import Channels
from opgap.tasks.engine.compare.checks import CallGap, Measurements
from opgap.tasks.engine.compare.metrics import ruins
from opgap.tasks.engine.compare.metrics.built_in import Answer
from opgap.tasks.engine.compare.metrics.score import FEWEST_SAMPLES
from opgap.tasks.engine.compare.metrics.scorer import Outputs, Scorer, as_scored, scored_samples
from opgap.tasks.engine.compare.parts import Output, PartGaps, Parts, Place, mean_power
from opgap.tasks.engine.compare.tokens import compare_logits
from opgap.tasks.engine.compare.verdict import Judgement
from opgap.tasks.graphs.gaps import measure
from opgap.tasks.graphs.samples import ModelData
from opgap.tasks.graphs.tensors import from_row, read_sequence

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
    with _Closely(model, criteria) as closely:
        scorer = model.scoring and closely.enter_context(Scorer(model, criteria.metrics))
        to_score = {*scored_samples(facts)} if scorer else set()
        for number, pairs in samples:
            methods, scored, calls[number] = facts.calls_of(max(number, 0)), [], []
            for turn, (right, wrong) in enumerate(pairs):
                is_token = bool(facts.prompts and turn >= facts.prompts.first_calls[number])
                is_scored = number in to_score and bool(facts.prompts or not turn)
                gaps = [measure(*pair) for pair in zip(right, wrong, strict=True)]
                token = compare_logits(right[0][:, -1], wrong[0][:, -1]) if is_token else None
                calls[number].append(CallGap(methods[turn], gaps, token, is_scored))
                closely.add(methods[turn], (number, turn), right, wrong)
                scored += [(right, wrong)] if is_scored and (is_token or not turn) else []
            if scorer and scored:
                sides = (as_scored(facts, number, side) for side in zip(*scored, strict=True))
                for choice in scorer.add(number, next(sides), next(sides), texts.get(number)):
                    closely.add_mask(methods[0], number, *choice)
        scores, flips = ([*scorer.scores()], scorer.flips) if scorer else ((), ())
    measured = Measurements(
        facts,
        _beside_the_added(facts, calls),
        [*closely.parts.gaps(), *closely.channels.collapsed(criteria.limit_db)],
        closely.agreements,
        scores,
        partial(_speaks_for, model, criteria, sorted(to_score & calls.keys()), bool(texts)),
        has_enough_samples=len(scorer.distinct if scorer else ()) >= FEWEST_SAMPLES,
        lost_classes=dict(closely.lost_classes(criteria.min_agreement)),
    )
    return Judgement(measured, criteria, flips)


class _Closely(contextlib.ExitStack):
    """Looks into each output for what its SQNR would not show."""

    def __init__(self, model: ModelData, criteria: Criteria) -> None:
        super().__init__()
        self._model, self._limit_db = model, criteria.limit_db
        shapes = {(it.method, it.output): it.unflattened for it in model.layouts if it.unflattened}
        self.parts, self.channels = Parts(model), Channels(shapes)
        self._decisions = {
            (name, it.output): it
            for name, interface in model.facts.interfaces.items()
            for it in interface.decisions
            if not criteria.precision.is_full
        }
        self.agreements: dict[Output, Agreement] = {}
        self._masks: dict[Output, Agreement] = {}
        self._scores = {(it.method, it.output): it.scores for it in model.layouts if it.scores}
        is_read = self._scores.keys() & self._decisions.keys()
        self._reference = self.enter_context(model.read(REFERENCE)) if is_read else None

    def add(self, method: str, place: Place, rights: Outputs, wrongs: Outputs) -> None:
        prompts = self._model.facts.prompts
        for index, (right, wrong) in enumerate(zip(rights, wrongs, strict=True)):
            output = method, index
            if right.shape != wrong.shape or (prompts and method == prompts.decoder):
                continue
            if decision := self._decisions.get(output):
                agreement = self.agreements.setdefault(output, Agreement(decision))
                is_same = torch.equal(right, wrong.to(right.dtype))
                is_sure = None if is_same else self._sure_choices(output, place, right)
                agreement.add(place, right, wrong, is_sure)
            else:
                self.parts.add(output, place, right, wrong)
                self.channels.add(output, place, right, wrong)

    def add_mask(self, method: str, sample: int, index: int, right: Answer, wrong: Answer) -> None:
        """Scores that a metric reads as a class for each pixel or token."""
        if self._model.facts.prompts or not right.output.is_floating_point():
            return
        theirs, ours = right.classes(right.output), wrong.classes(wrong.output)
        if len(theirs) > 1:
            is_same, scores = torch.equal(theirs, ours), right.logits(right.output)
            mask = self._masks.setdefault((method, index), Agreement(Decision(output=index)))
            sure = None if is_same else sure_choices(scores, theirs, self._limit_db)
            mask.add((sample, 0), theirs, ours, sure)

    def lost_classes(self, least: float) -> Iterator[tuple[Output, str]]:
        for output, mask in (self._masks | self.agreements).items():
            if lost := mask.lost_class(least):
                yield output, lost[0]

    def _sure_choices(
        self, output: Output, place: Place, chosen: torch.Tensor
    ) -> torch.Tensor | None:
        """None unless the float model's scores are stored for that call."""
        if not (self._reference and (scores := self._scores.get(output))):
            return None
        row = self._reference.get(TensorKey("operator", place[0], *scores, place[1]))
        return sure_choices(from_row(row), chosen, self._limit_db) if row else None


def _beside_the_added(
    facts: ModelFacts, calls: dict[int, list[CallGap]]
) -> dict[int, list[CallGap]]:
    """A constant input leaves little signal, so its error is held to that of the added samples."""
    added = [it for at in range(facts.own_samples, facts.given_samples) for it in calls.get(at, ())]

    def beside(call: CallGap) -> CallGap:
        alike = [it.outputs for it in added if it.method == call.method]
        powers = (mean_power([it[at] for it in alike]) for at in range(len(call.outputs)))
        pairs = zip(call.outputs, powers, strict=True)
        return replace(call, outputs=[gap.beside(power) for gap, power in pairs])

    own = calls.keys() & range(facts.own_samples if added else 0)
    return {at: [*map(beside, each)] if at in own else each for at, each in calls.items()}


def _speaks_for(
    model: ModelData,
    criteria: Criteria,
    samples: Sequence[int],
    has_run_free: bool,
    name: str,
    output: Output,
    part: PartGaps | None,
) -> bool:
    method, index = output
    if (prompts := model.facts.prompts) and method != prompts.decoder:
        # The decoder's calls get the float encoder's output. Only free text rests on the device's.
        is_text = criteria.metrics[name].kind == "wer" and has_run_free
        return is_text and ruins.speaks_for(model, name, criteria.metrics, samples, 0)
    region = (part.name, lambda sample, shape: part.region((sample, 0), shape)) if part else None
    return ruins.speaks_for(model, name, criteria.metrics, samples, index, region)


def _stored(
    model: ModelData, sample: int, eager: TensorReader, other: TensorReader, most: int | None
) -> Iterator[tuple[Outputs, Outputs]]:
    for call in range(len(model.facts.calls_of(sample)[:most])):
        yield (
            read_sequence(eager, "output", sample, call),
            read_sequence(other, "output", sample, call),
        )
