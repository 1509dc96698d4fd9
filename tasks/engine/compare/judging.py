"""Compares the outputs of a program, or of a simulation, with eager PyTorch's."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import torch

from opgap.artifacts.facts import Decision, ModelFacts
from opgap.artifacts.files import EAGER_OUTPUTS, REFERENCE
from opgap.artifacts.records import Replay
from opgap.artifacts.tables.tensors import TensorKey, TensorReader
from opgap.configs.metrics import Criteria
from opgap.tasks.engine.compare.agreement import Agreement, sure_choices
from opgap.tasks.engine.compare.channels import Channels
from opgap.tasks.engine.compare.checks import CallGap
from opgap.tasks.engine.compare.metrics.built_in import Answer
from opgap.tasks.engine.compare.metrics.ruins import RuinTest
from opgap.tasks.engine.compare.metrics.score import FEWEST_SAMPLES
from opgap.tasks.engine.compare.metrics.scorer import Outputs, Scorer, as_scored, scored_samples
from opgap.tasks.engine.compare.parts import Output, Parts, Place, mean_power
from opgap.tasks.engine.compare.tokens import compare_logits
from opgap.tasks.engine.compare.verdict import Judgement
from opgap.tasks.graphs.gaps import measure
from opgap.tasks.graphs.samples import ModelData
from opgap.tasks.graphs.tensors import from_row, last_position, read_sequence

Pairs = Iterable[tuple[Outputs, Outputs]]
"""The float model's outputs and the other's, for each call of a sample."""


def judge(model: ModelData, replay: Replay, outputs: Path, criteria: Criteria) -> Judgement:
    return judge_together(model, [(replay, outputs)], criteria)


def judge_together(
    model: ModelData, runs: Sequence[tuple[Replay, Path]], criteria: Criteria
) -> Judgement:
    """Each sample by the last of the runs that has it."""
    with model.read(EAGER_OUTPUTS) as eager, contextlib.ExitStack() as files:
        opened = [(replay, files.enter_context(TensorReader(file))) for replay, file in runs]
        by_sample = {number: it for it in opened for number in it[0].samples_of(model.facts)}

        def pairs(sample: int, replay: Replay, shipped: TensorReader) -> Pairs:
            for call in range(len(model.facts.calls_of(sample)[: replay.cut_short.get(sample)])):
                right = read_sequence(eager, "output", sample, call)
                yield right, read_sequence(shipped, "output", sample, call)

        samples = ((number, pairs(number, *it)) for number, it in by_sample.items())
        texts = {number: it for replay, _ in runs for number, it in texts_of(replay).items()}
        return judge_outputs(model, samples, criteria, texts)


def texts_of(replay: Replay) -> dict[int, tuple[str, str]]:
    return {it.sample: (it.reference_result, it.device_result) for it in replay.free_runs}


def judge_outputs(
    model: ModelData,
    samples: Iterable[tuple[int, Pairs]],
    criteria: Criteria,
    texts: Mapping[int, tuple[str, str]] = {},
) -> Judgement:
    """A sample with a negative number is none of the test samples."""
    facts, calls = model.facts, dict[int, list[CallGap]]()
    with _Inspector(model, criteria) as inspector:
        scorer = model.scoring and inspector.enter_context(Scorer(model, criteria.metrics))
        to_score = {*scored_samples(facts)} if scorer else set()
        for number, pairs in samples:
            methods, scored, calls[number] = facts.calls_of(max(number, 0)), [], []
            for turn, (right, wrong) in enumerate(pairs):
                is_token = bool(facts.prompts and turn >= facts.prompts.first_calls[number])
                is_scored = number in to_score and bool(facts.prompts or not turn)
                gaps = [measure(*pair) for pair in zip(right, wrong, strict=True)]
                token = (
                    compare_logits(*map(last_position, (right[0], wrong[0]))) if is_token else None
                )
                calls[number].append(CallGap(methods[turn], gaps, token, is_scored))
                inspector.add(methods[turn], (number, turn), right, wrong)
                scored += [(right, wrong)] if is_scored and (is_token or not turn) else []
            if scorer and scored:
                sides = (as_scored(facts, number, side) for side in zip(*scored, strict=True))
                for choice in scorer.add(number, next(sides), next(sides), texts.get(number)):
                    inspector.add_mask(methods[0], number, *choice)
        scores, flips = ([*scorer.scores()], scorer.flips) if scorer else ((), ())
    ruins = RuinTest(model, criteria.metrics, sorted(to_score & calls.keys()), bool(texts))
    return Judgement(
        facts,
        criteria,
        _with_signal_of_added_samples(facts, calls),
        [*inspector.parts.gaps(), *inspector.channels.collapsed(criteria.limit_db)],
        inspector.agreements,
        scores,
        flips,
        ruins.is_noticed,
        has_enough_samples=len(scorer.distinct if scorer else ()) >= FEWEST_SAMPLES,
        lost_classes=dict(inspector.lost_classes(criteria.min_agreement)),
    )


class _Inspector(contextlib.ExitStack):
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


def _with_signal_of_added_samples(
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
