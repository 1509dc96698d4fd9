"""Finds the outputs that a metric can judge: those that it would notice being ruined.

Two ruined programs stand for all that ignore their input. One gives each sample the answer to
another, and one gives all the same answer.
"""

import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch

from opgap.artifacts.files import EAGER_OUTPUTS, SCORERS
from opgap.configs.metrics import Metric
from opgap.tasks.engine.compare.metrics.score import Score
from opgap.tasks.engine.compare.metrics.scorer import Scorer, scored_outputs
from opgap.tasks.engine.compare.parts import Output, PartGaps
from opgap.tasks.graphs.samples import ModelData

_SAMPLES_FOR_USUAL, _MOST_BYTES = 33, 256 << 20

# A search judges many programs of one model, and the answer depends on none of them.
_KNOWN: dict[object, bool] = {}


@dataclass(frozen=True)
class RuinTest:
    model: ModelData
    metrics: Mapping[str, Metric]
    samples: Sequence[int]
    has_run_free: bool

    def is_noticed(self, name: str, output: Output, part: PartGaps | None) -> bool:
        model, metric, (method, index) = self.model, self.metrics[name], output
        if (prompts := model.facts.prompts) and method != prompts.decoder:
            # The decoder's calls get the float encoder's output. Only free text has the device's.
            is_text = metric.kind == "wer" and self.has_run_free
            return is_text and self.is_noticed(name, (prompts.decoder, 0), None)
        assert model.scoring is not None
        files = model.scoring(SCORERS), model.path_of(EAGER_OUTPUTS)
        key = files, name, repr(metric), tuple(self.samples), index, part and part.name
        if key not in _KNOWN:
            _KNOWN[key] = all(it and it.surely_misses for it in self._scores(name, index, part))
        return _KNOWN[key]

    def _scores(self, name: str, output: int, part: PartGaps | None) -> Iterator[Score | None]:
        """None where the metric does not read the output."""
        model, samples = self.model, self.samples
        draw, noise = random.Random(0), torch.Generator().manual_seed(0)
        others = draw.sample(samples, len(samples))
        with model.read(EAGER_OUTPUTS) as eager:

            def rows_of(sample: int) -> torch.Tensor:
                found = scored_outputs(model, eager, sample)[output]
                return found if found.dim() else found[None]

            def shuffled(at: int) -> torch.Tensor:
                rows = rows_of(others[at])
                return rows[torch.randperm(len(rows), generator=noise)]

            first = rows_of(others[0])
            most = min(_SAMPLES_FOR_USUAL, _MOST_BYTES // max(first.nbytes, 1) + 1)
            some = torch.cat([_fitted(rows_of(it), first) for it in others[:most]])
            usual = some.double().median(0).values
            for ruin in (shuffled, lambda at: usual):
                with Scorer(model, {name: self.metrics[name]}) as scorer:
                    if not scorer.reads(name, output):
                        yield None
                        return
                    for at, sample in enumerate(samples):
                        right = scored_outputs(model, eager, sample)
                        wrong = [*right]
                        wrong[output] = _fitted(ruin(at), right[output])
                        if part:
                            region = part.region((sample, 0), right[output].shape)
                            region = torch.tensor(False) if region is None else region
                            wrong[output] = torch.where(region, wrong[output], right[output])
                        scorer.add(sample, right, wrong)
                    yield next(scorer.scores())


def _fitted(values: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """Repeated or cut, which keeps a last axis of classes in step."""
    if not values.numel():
        return torch.zeros_like(like)
    if values.numel() != like.numel():
        values = values.flatten()[torch.arange(like.numel()) % values.numel()]
    return values.reshape(like.shape).to(like.dtype)
