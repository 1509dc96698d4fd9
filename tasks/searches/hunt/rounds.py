"""One round of a hunt: many graphs in each lowering, and a closer look at those that fail."""

import itertools
import random
import traceback
from collections.abc import Iterator, Sequence
from dataclasses import replace

from opgap.artifacts.hunts.experience import Outcome
from opgap.artifacts.hunts.findings import CPU_KERNELS
from opgap.tasks.searches.deadline import Deadline
from opgap.tasks.searches.hunt.answers import answers_of
from opgap.tasks.searches.hunt.catalog import Catalog
from opgap.tasks.searches.hunt.drawing import Drawing, Kind
from opgap.tasks.searches.hunt.explaining import cause_of, explained, is_refused
from opgap.tasks.searches.hunt.graphs import Graph, joined
from opgap.tasks.searches.hunt.plan import Catch, Lead, Round
from opgap.tasks.searches.hunt.reducing import Reduction
from opgap.tasks.searches.hunt.steering import Steering
from opgap.tasks.searches.hunt.trials import Answers, Trial, Trials

_LENGTHS = (1, 2, 2, 3, 3, 3, 4, 4, 5)
_MOST_GRAPHS: dict[Kind, int] = {"static": 16, "dynamic": 4, "state": 6}
_CHANCES: dict[Kind, float] = {"static": 0.7, "dynamic": 0.17, "state": 0.13}
# A crash costs the lowering of the whole batch again, so a batch should mostly have none.
_MOST_RISK, _RISK_OF_THE_NEW = 0.8, 0.15
# What always failed may have been fixed.
_LEAST_CHANCE = 0.005
Question = tuple[Graph, Answers]


class Hunter:
    def __init__(self, trials: Trials, catalog: Catalog, plan: Round) -> None:
        self._trials, self._catalog, self._known = trials, catalog, [*plan.known]
        self._draw, self._deadline = random.Random(plan.seed), Deadline(plan.seconds)
        self._steering = Steering(catalog, plan.experience, trials.target.delegates)
        self._names = (f"g{it}" for it in itertools.count())
        self._catch, self._owes_a_batch = Catch(self._steering.new), plan.is_first

    @property
    def _has_time(self) -> bool:
        return self._owes_a_batch or self._deadline.has_time

    def hunt(self) -> Catch:
        while self._has_time:
            if batch := [*self._batch()]:
                self._try(batch)
                self._owes_a_batch = False
        self._catch.counts["lowerings"] = self._trials.count
        return self._catch

    def _batch(self) -> Iterator[Question]:
        draw, target, steering = self._draw, self._trials.target, self._steering
        (kind,) = draw.choices([*_CHANCES], [*_CHANCES.values()])
        kind = "static" if kind == "dynamic" and not target.has_dynamic_shapes else kind
        others = [
            it for it in target.other_quantizers if target.using(it).precision == target.precision
        ]
        scheme, ops, count, risk = draw.choice(["", *others]), steering.chooser(draw), 0, 0.0
        has_norms = draw.random() < 0.1
        while count < _MOST_GRAPHS[kind] and risk < _MOST_RISK and self._has_time:
            drawing = Drawing(self._catalog, ops.__next__, draw, next(self._names))
            graph = replace(drawing.graph(draw.choice(_LENGTHS), kind), scheme=scheme)
            # For these, a quantizer takes seconds to export its patterns.
            is_slow = target.is_quantized and any(
                "batch_norm" in it.op for it in graph.steps.values()
            )
            if is_slow and not has_norms:
                continue
            if answers := answers_of(graph, target.numerics):
                own = steering.risk(graph)
                if draw.random() < max((1 - own) ** 3, _LEAST_CHANCE):
                    count, risk = count + 1, risk + own + _RISK_OF_THE_NEW * steering.novelty(graph)
                    yield graph, answers

    def _try(self, batch: Sequence[Question]) -> bool:
        """Whether one of them failed."""
        if not self._has_time:
            return True
        whole = joined(graph for graph, _ in batch)
        trial = self._trials.run(whole, {name: it for _, own in batch for name, it in own.items()})
        if trial.kind in ("crash", "invalid") and len(batch) > 1:
            halves = [self._try(it) for it in (batch[: len(batch) // 2], batch[len(batch) // 2 :])]
            if trial.crash and not any(halves):
                self._open(whole, trial)
            return True
        for graph, _ in batch:
            self._catch.counts["graphs"] += trial.kind != "invalid"
            if trial.crash or not trial.wrong.isdisjoint(graph.outputs):
                self._open(graph, trial, whole)
            elif trial.kind != "invalid":
                self._steering.note(graph, "right", trial.delegated)
        return trial.kind != "right"

    def _open(self, graph: Graph, failure: Trial, company: Graph | None = None) -> None:
        try:
            self._explain(graph, failure, company)
        # PyTorch may refuse a graph that has been cut. The round's other leads must not go with it.
        except (RuntimeError, IndexError, ValueError):
            traceback.print_exc()
            self._catch.counts["unexplained"] += 1

    def _explain(self, graph: Graph, failure: Trial, company: Graph | None) -> None:
        reduction = Reduction(self._trials, graph, failure)
        if company and len(company.steps) > len(graph.steps) and not reduction.take(graph):
            self._trials.start_afresh()
            if not reduction.take(company):
                self._catch.counts["unexplained"] += 1
                return
        reduction.to_fewest_steps()
        reduction.to_first_mistake()
        crash = reduction.failure.crash
        is_beyond = is_refused(self._trials, reduction) or not self._trials.is_sound(
            reduction.graph
        )
        outcome: Outcome = "unsupported" if is_beyond else "crash" if crash else "wrong"
        self._steering.note(reduction.graph, outcome, reduction.failure.delegated)
        if is_beyond:
            return
        guess = cause_of(reduction, CPU_KERNELS)
        is_known = crash and any(map(guess.is_same_as, self._known))
        found = guess if is_known else explained(self._trials, reduction, self._known)
        if isinstance(found, Lead):
            self._catch.leads.append(found)
            self._known.append(found.cause)
        else:
            self._catch.met.append(found)
