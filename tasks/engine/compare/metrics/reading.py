"""What a model's outputs stand for, as far as its samples and labels tell."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from opgap.artifacts.files import EAGER_OUTPUTS
from opgap.artifacts.tables.tensors import TensorReader
from opgap.configs.metrics import Metric
from opgap.tasks.engine.compare.metrics.built_in import Answer
from opgap.tasks.graphs.samples import ModelData
from opgap.tasks.graphs.tensors import read_sequence

_SAMPLES_LOOKED_AT = 64


class AnswerReader:
    def __init__(self, model: ModelData, labels: TensorReader, padding: int | None) -> None:
        facts = self._facts = model.facts
        self._padding, samples = padding, range(min(facts.own_samples, _SAMPLES_LOOKED_AT))
        with model.read(EAGER_OUTPUTS) as eager:
            rows = [
                row for it in samples if not facts.prompts for row in eager.sequence("output", it)
            ]
        beyond = {it.output_index for it in rows if (it.min or 0) < 0 or (it.max or 0) > 1}
        self._probabilities = {it.output_index for it in rows} - beyond
        self._labels = [label for it in samples for label in read_sequence(labels, "input", it)]
        self._is_yes_or_no: dict[tuple[int, int | None], bool] = {}

    def answer(
        self,
        metric: Metric,
        at: int,
        output: torch.Tensor,
        label: torch.Tensor | None,
        inputs: Sequence[torch.Tensor],
    ) -> Answer:
        """The float model's, with its output at this place."""
        answer = Answer(output, output, metric, at in self._probabilities, label)
        if self._facts.prompts:
            return replace(answer, next_tokens=output.argmax(-1))
        if (key := (at, metric.axis)) not in self._is_yes_or_no:
            self._is_yes_or_no[key] = self._labels_each_score(answer)
        return self._with_tokens(replace(answer, is_yes_or_no=self._is_yes_or_no[key]), inputs)

    def _labels_each_score(self, answer: Answer) -> bool:
        """As a binary mask does, or several labels at once. One-hot labels do not."""
        shape = answer.output.shape
        alike = [it.reshape(shape) for it in self._labels if it.numel() == shape.numel()]
        sums = (answer.vectors(label).sum(1) for label in alike)
        return not all(torch.allclose(it, torch.ones_like(it), atol=1e-3) for it in sums)

    def _with_tokens(self, answer: Answer, inputs: Sequence[torch.Tensor]) -> Answer:
        names = (it.name.lower() for it in self._facts.arguments if it.dtype)
        rows = {name: it for name, it in zip(names, inputs, strict=True) if it.dim() == 1}
        whole = (it for name, it in rows.items() if not ("mask" in name or it.is_floating_point()))
        ids = next(whole, None)
        mask = None if ids is None or self._padding is None else ids != self._padding
        for name in [name for name in rows if name.endswith("mask")][:1]:
            # PyTorch's own marks the padding, and one that is added to scores is 0 elsewhere.
            is_inverse = name.endswith("padding_mask") or bool(rows[name].double().max() <= 0)
            mask = rows[name] == 0 if is_inverse else rows[name] != 0
        # A vector of as many classes as there are tokens is still no sequence.
        is_sequence = answer.output.dim() > 1 or not answer.output.is_floating_point()
        if mask is not None and not (is_sequence and answer.output.shape[:1] == mask.shape):
            mask = None
        ids = ids if ids is None or mask is None else ids[mask]
        following = None if ids is None or len(ids) < 2 else ids[1:].long()
        return replace(answer, mask=mask, next_tokens=following)
