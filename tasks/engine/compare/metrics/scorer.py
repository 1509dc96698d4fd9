"""Takes the outputs of one sample after another, and gives the model's metrics."""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from opgap.artifacts.facts import ModelFacts
from opgap.artifacts.files import INPUTS, ITEMS, LABELS, SCORERS
from opgap.artifacts.keys import digest
from opgap.artifacts.report.metrics import Flip
from opgap.artifacts.tables.parquet import read_rows
from opgap.artifacts.tables.rows import ItemRow
from opgap.artifacts.tables.tensors import TensorReader
from opgap.configs.errors import suggest
from opgap.configs.metrics import BUILT_IN, Metric
from opgap.tasks.engine.compare.metrics.built_in import FORMULAS, Answer, Formula, Tally, Unfit
from opgap.tasks.engine.compare.metrics.detection import Detection
from opgap.tasks.engine.compare.metrics.labels import Scorers
from opgap.tasks.engine.compare.metrics.own import OwnFunction
from opgap.tasks.engine.compare.metrics.reading import AnswerReader
from opgap.tasks.engine.compare.metrics.score import FEWEST_SAMPLES, Score
from opgap.tasks.engine.model.errors import ModelError
from opgap.tasks.graphs.samples import ModelData
from opgap.tasks.graphs.tensors import last_position, raw_bytes, read_sequence

Outputs = Sequence[torch.Tensor]


class Scorer(contextlib.ExitStack):
    def __init__(
        self, model: ModelData, metrics: Mapping[str, Metric], notes_confusions: bool = False
    ) -> None:
        super().__init__()
        path_of = model.scoring
        assert path_of is not None
        self.confusions: dict[str, list[Counter[tuple[int, int]]]] = {
            name: []
            for name, it in metrics.items()
            if notes_confusions
            and it.built_in
            and it.built_in.takes_labels
            and it.kind not in ("wer", "map")
        }
        """For each item, how often the float model gives each class for each label."""
        facts = self._facts = model.facts
        self._metrics, self._stored = metrics, Scorers.read(path_of(SCORERS))
        self._labels = self.enter_context(TensorReader(path_of(LABELS)))
        self._inputs = self.enter_context(model.read(INPUTS))
        self._items: dict[int, list[ItemRow]] = defaultdict(list)
        for row in read_rows(path_of(ITEMS), ItemRow):
            self._items[row.sample].append(row)
        method = facts.prompts.decoder if facts.prompts else facts.first_method
        self._names = facts.output_names[facts.outputs_of(method)]
        self._chosen = {name: self._output_of(name, it) for name, it in metrics.items()}
        self._reading = AnswerReader(model, self._labels, self._stored.padding)
        self._tallies: dict[str, list[list[Sequence[float]]]] = defaultdict(list)
        functions = self._stored.functions
        self._own: dict[str, OwnFunction | Detection] = {
            name: Detection(name, it, functions.get(it.function or ""))
            if it.reads_boxes
            else OwnFunction(name, functions[it.kind])
            for name, it in metrics.items()
            if it.reads_boxes or not it.built_in
        }
        self._samples, self.flips = list[int](), list[Flip]()
        self.distinct: set[str] = set()
        """Digests of the first items that are no copies of each other."""

    def reads(self, name: str, output: int) -> bool:
        is_given_all = name in self._own and self._metrics[name].output is None
        return is_given_all or self._chosen[name] == output

    def add(
        self, sample: int, right: Outputs, wrong: Outputs, texts: tuple[str, str] | None = None
    ) -> list[tuple[int, Answer, Answer]]:
        """Of a model that generates, the logits of all its tokens, and what both said when free.

        Returns both sides' answers, with their output, where a metric takes them for classes.
        """
        choices: dict[tuple[int, int], tuple[int, Answer, Answer]] = {}
        inputs = read_sequence(self._inputs, "input", sample)
        size = len(inputs[0]) if inputs and inputs[0].dim() > 1 else 1
        items = self._items.get(sample) or [ItemRow(sample, f"sample {sample}", None)] * size
        labels = dict(enumerate(read_sequence(self._labels, "input", sample)))
        for row, item in enumerate(items):
            given, theirs, ours = (
                [_row_of(it, row, size) for it in side] for side in (inputs, right, wrong)
            )
            label, flips = labels.get(row), list[Flip]()
            if len(self.distinct) < FEWEST_SAMPLES:
                self.distinct.add(digest(map(raw_bytes, (*given, *theirs))))
            for name, metric in self._metrics.items():
                at = self._chosen[name]
                if own := self._own.get(name):
                    chosen = slice(None) if metric.output is None else slice(at, at + 1)
                    truth = item.transcript if label is None else label
                    own.add(theirs[chosen], ours[chosen], truth)
                    continue
                answer = self._reading.answer(metric, at, theirs[at], label, given)
                pair = [answer, replace(answer, output=ours[at])]
                pair = self._with_words(pair, item, texts) if metric.kind == "wer" else pair
                self._tallies[name].append(self._tally(name, item, pair))
                flips += self._flip(item, *pair)
                if FORMULAS[metric.kind].chooses_class and ours[at].shape == theirs[at].shape:
                    choices[row, at] = at, pair[0], pair[1]
                if name in self.confusions and label is not None:
                    self.confusions[name].append(_confusion(answer))
            self._samples.append(sample)
            self.flips += sorted(flips, key=lambda it: it.label is None)[:1]
        return [*choices.values()]

    def scores(self) -> Iterator[Score]:
        for name, metric in self._metrics.items() if self._samples else ():
            if own := self._own.get(name):
                of_float, of_device = partial(own.figure, 0), partial(own.figure, 1)
                yield Score.of(name, metric, self._samples, of_float, of_device)
                continue
            width = max(len(side) for pair in self._tallies[name] for side in pair)
            sides = np.zeros((2, len(self._samples), width))
            for at, pair in enumerate(self._tallies[name]):
                for side, tally in zip(sides, pair, strict=True):
                    side[at, : len(tally)] = tally
            formula = FORMULAS[metric.kind]
            of_float, of_device = (partial(_figure, formula, side) for side in sides)
            is_proportion = formula.chooses_class and bool((sides[:, :, 1] == 1).all())
            yield Score.of(name, metric, self._samples, of_float, of_device, is_proportion)

    def _tally(self, name: str, item: ItemRow, pair: Sequence[Answer]) -> list[Sequence[float]]:
        theirs, ours = pair
        formula, classes = FORMULAS[theirs.metric.kind], self._stored.classes
        try:
            right = formula.tally(theirs)
            if self._stored.are_classes_guessed and theirs.output.is_floating_point():
                count = theirs.logits(theirs.output).shape[1]
                if BUILT_IN[theirs.metric.kind].needs_labels and count != len(classes):
                    raise Unfit(
                        f"the labels have {len(classes)} names, and the model {count} classes. List"
                        " their names in 'classes', in the order of the outputs"
                    )
        except Unfit as error:
            raise ModelError(f"{name} cannot be measured on {item.name!r}: {error}.") from None
        # A wrong shape is a gap in itself, and has no figure.
        is_alike = ours.output.shape == theirs.output.shape
        return [right, formula.tally(ours) if is_alike else [np.nan] * len(right)]

    def _flip(self, item: ItemRow, theirs: Answer, ours: Answer) -> Iterator[Flip]:
        said: list[str | None] = [theirs.words[0], ours.words[0], item.transcript]
        if FORMULAS[theirs.metric.kind].chooses_class and ours.output.shape == theirs.output.shape:
            chosen = [theirs.classes(theirs.output), ours.classes(ours.output)]
            chosen += [theirs.truth()[0]] if BUILT_IN[theirs.metric.kind].needs_labels else []
            names = dict(enumerate(self._stored.classes))
            if len(chosen[0]) == 1:
                said = [*(names.get(int(it), str(int(it))) for it in chosen), None]
        if said[0] != said[1]:
            yield Flip(
                sample=item.sample, name=item.name, reference=said[0], device=said[1], label=said[2]
            )

    def _with_words(
        self, pair: Sequence[Answer], item: ItemRow, texts: tuple[str, str] | None
    ) -> list[Answer]:
        """A CTC tokenizer needs its blanks, to tell a double letter from a long one."""
        decode = partial(
            self._stored.tokenizer.decode, skip_special_tokens=bool(self._facts.prompts)
        )
        said = texts or [decode(it.classes(it.output).tolist()) for it in pair]
        right = said[0] if item.transcript is None else item.transcript
        return [replace(it, words=(text, right)) for it, text in zip(pair, said, strict=True)]

    def _output_of(self, name: str, metric: Metric) -> int:
        known = {key: at for at, it in enumerate(self._names) for key in (it, str(at))}
        if metric.output is not None and metric.output not in known:
            hint = suggest(metric.output, self._names)
            raise ModelError(f"{name}: the model has no output '{metric.output}'. {hint}")
        return known.get("logits" if metric.output is None else metric.output, 0)


def scored_samples(facts: ModelFacts) -> list[int]:
    """The user's own. A drive may start with another method than the first."""
    if facts.prompts:
        return [*range(len(facts.prompts.labels))]
    return [it for it in range(facts.own_samples) if facts.calls_of(it)[0] == facts.first_method]


def scored_outputs(model: ModelData, reader: TensorReader, sample: int) -> Outputs:
    calls = range(len(model.facts.calls_of(sample)) if model.facts.prompts else 1)
    outputs = [read_sequence(reader, "output", sample, it) for it in calls]
    return as_scored(model.facts, sample, outputs)


def as_scored(facts: ModelFacts, sample: int, calls: Sequence[Outputs]) -> Outputs:
    """The first call's outputs, or the logits of the last calls, which generate."""
    if not facts.prompts:
        return calls[0]
    count = len(facts.calls_of(sample)) - facts.prompts.first_calls[sample]
    return [torch.stack([last_position(it[0]) for it in calls[-count:]], 1)]


def _confusion(answer: Answer) -> Counter[tuple[int, int]]:
    label, counts = answer.truth()
    chosen = answer.classes(answer.output)[counts].clamp(min=0)
    size = int(chosen.max()) + 1 if len(chosen) else 1
    pairs, each = (label[counts] * size + chosen).unique(return_counts=True)
    return Counter(
        {divmod(it, size): n for it, n in zip(pairs.tolist(), each.tolist(), strict=True)}
    )


def _figure(formula: Formula, tallies: Tally, items: Any) -> float:
    return formula.figure(np.bincount(items, minlength=len(tallies)) @ tallies)


def _row_of(tensor: torch.Tensor, row: int, size: int) -> torch.Tensor:
    return tensor[row] if tensor.dim() and len(tensor) == size else tensor
