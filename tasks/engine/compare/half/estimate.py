"""Works out what a program that x86 has run would give on a core with fp16 arithmetic."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from opgap.artifacts.files import EAGER_OUTPUTS
from opgap.artifacts.records import Replay
from opgap.artifacts.tables.tensors import TensorReader
from opgap.configs.metrics import Criteria
from opgap.tasks.engine.compare.half.evaluation import HalfArithmetic, Harm, InHalf
from opgap.tasks.engine.compare.judging import Pairs, judge_outputs, texts_of
from opgap.tasks.engine.compare.verdict import Judgement
from opgap.tasks.graphs.evaluation import State
from opgap.tasks.graphs.program import Methods
from opgap.tasks.graphs.samples import ModelData, Sample
from opgap.tasks.graphs.tags import HANDLE, get_tag
from opgap.tasks.graphs.tensors import as_tensor, read_sequence


class Estimate(NamedTuple):
    verdict: Judgement
    worst: Harm | None
    products: Mapping[int, int]
    """By sample."""


def estimate(
    reference: Methods,
    handles: set[int],
    model: ModelData,
    replay: Replay,
    outputs: Path,
    criteria: Criteria,
) -> Estimate:
    """The float program with those errors at these operators, and with x86's own on its outputs."""
    calls = (node for program in reference.values() for node in program.calls)
    arithmetic = HalfArithmetic({node for node in calls if get_tag(node, HANDLE) in handles})
    numbers, products = replay.samples_of(model.facts), dict[int, int]()

    def pairs(number: int, sample: Sample) -> Pairs:
        state: State = {}
        before = arithmetic.products
        for turn, call in enumerate(sample[: replay.cut_short.get(number)]):
            evaluation = InHalf(arithmetic, reference[call.method], call.inputs, state=state)
            changed = evaluation.outputs(model.facts.interfaces[call.method].written_inputs)
            state = {**state, **evaluation.next_state()}
            right, ran = (read_sequence(it, "output", number, turn) for it in (eager, shipped))
            yield right, [*_with_both_errors(right, ran, changed)]
        products[number] = arithmetic.products - before

    with model.read(EAGER_OUTPUTS) as eager, TensorReader(outputs) as shipped, torch.no_grad():
        each = zip(numbers, model.samples(numbers), strict=True)
        samples = ((number, pairs(number, sample)) for number, sample in each)
        verdict = judge_outputs(model, samples, criteria, texts_of(replay))
    return Estimate(verdict, arithmetic.worst, products)


def _with_both_errors(*sides: list[Any]) -> Iterator[torch.Tensor]:
    for right, ran, changed in zip(*sides[:2], map(as_tensor, sides[2]), strict=True):
        if changed.shape != right.shape:
            yield changed
        elif right.is_floating_point():
            both = changed.float() + (ran.float() - right.float())
            yield both.where(right.isfinite() & ran.isfinite(), ran.float()).to(right.dtype)
        else:
            yield ran.to(changed.dtype).where(changed == right, changed)
