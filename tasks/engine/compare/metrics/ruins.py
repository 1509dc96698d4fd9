"""Finds the outputs that a metric can judge: those that it would notice being ruined.

Two ruined programs stand for all that ignore their input. One gives each sample the answer to
another, and one gives all the same answer.
"""

import random
from collections.abc import Callable, Iterator, Mapping, Sequence

import torch

from opgap.artifacts.files import EAGER_OUTPUTS, SCORERS
from opgap.configs.metrics import Metric
from opgap.tasks.engine.compare.metrics.score import Score
from opgap.tasks.engine.compare.metrics.scorer import Scorer, scored_outputs
from opgap.tasks.graphs.samples import ModelData

_SAMPLES_FOR_USUAL, _MOST_BYTES = 33, 256 << 20
Chosen = Callable[[int, torch.Size], torch.Tensor | None]
"""The elements to ruin, of a sample's output with that shape."""

# A search judges many programs of one model, and the answer depends on none of them.
_KNOWN: dict[object, bool] = {}


def speaks_for(
    model: ModelData,
    name: str,
    metrics: Mapping[str, Metric],
    samples: Sequence[int],
    output: int,
    part: tuple[str, Chosen] | None = None,
) -> bool:
    assert model.scoring is not None
    files = model.scoring(SCORERS), model.path_of(EAGER_OUTPUTS)
    key = files, name, repr(metrics[name]), tuple(samples), output, part and part[0]
    if key not in _KNOWN:
        ruined = _ruined_scores(model, name, metrics[name], samples, output, part and part[1])
        _KNOWN[key] = all(it and it.surely_misses for it in ruined)
    return _KNOWN[key]


def _ruined_scores(
    model: ModelData,
    name: str,
    metric: Metric,
    samples: Sequence[int],
    output: int,
    chosen: Chosen | None,
) -> Iterator[Score | None]:
    """None where the metric does not read the output."""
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
            with Scorer(model, {name: metric}) as scorer:
                if not scorer.reads(name, output):
                    yield None
                    return
                for at, sample in enumerate(samples):
                    right = scored_outputs(model, eager, sample)
                    wrong = [*right]
                    wrong[output] = _fitted(ruin(at), right[output])
                    if chosen:
                        region = chosen(sample, right[output].shape)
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
