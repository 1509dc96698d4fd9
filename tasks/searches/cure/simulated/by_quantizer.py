"""Keeps the backend's quantizer, and changes its calibration and what the worst tensors get."""

import copy
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch.fx import Node

from opgap.artifacts.tables.rows import HandleRow
from opgap.configs.overrides import CALIBRATIONS, FLOAT
from opgap.tasks.backends.base import Backend
from opgap.tasks.graphs.progress import counted
from opgap.tasks.graphs.tags import HANDLE, get_tag
from opgap.tasks.searches.cure.changes import Move, amend
from opgap.tasks.searches.cure.plan import Candidate
from opgap.tasks.searches.cure.simulated.calibrated import Calibrated, Rounding, changed_modules
from opgap.tasks.searches.cure.simulated.observing import observe
from opgap.tasks.searches.cure.simulated.trials import Simulation, Trials
from opgap.tasks.searches.cure.tuning.changes import Changes
from opgap.tasks.searches.cure.tuning.idle_channels import lifted
from opgap.tasks.searches.cure.tuning.moments import Moments
from opgap.tasks.searches.cure.tuning.regridding import Grid, regridded
from opgap.tasks.searches.cure.tuning.rescaling import by_activations, by_weights, rescale
from opgap.tasks.searches.subsets import narrow

Moves = tuple[Move, ...]
_WORTH_DB = 0.5
# Where a float operator leaves the delegate, many of them cost more than fp16 does.
_MOST_ON_CPU = 0.15
_CLOSE_ENOUGH = 1.3
_EQUALIZING = 0.5
# Below this, the differences between two trials are chance.
_RUINED_DB = 3.0
_Change = Callable[[Node, Mapping[str, Any], Moments], dict[str, Any]]


class ByQuantizer:
    def __init__(
        self, trials: Trials, backend: Backend, operators: Mapping[int, HandleRow]
    ) -> None:
        self._trials, self._backend, self._operators = trials, backend, operators
        self._model = functools.lru_cache(1)(self._calibrated)
        self._trial = functools.cache(self._simulate)

    def search(self) -> list[Candidate]:
        """The choice, and what to fall back on. What costs no speed or size is tried first."""
        target, moves, safer = self._backend.target, Moves(), list[Moves]()
        for way in () if self._is_done(moves) else target.granularities:
            moves = self._better(moves, self._regrained(way))
        moves = self._recalibrated(moves)
        if not self._is_done(moves) and (tuned := self._with_tuned_weights(moves)) != moves:
            moves = self._recalibrated(tuned)
        first = list[Candidate]()
        for way in target.finer_ways:
            if self._is_done(moves):
                safer += [(*moves, Move(way, ()))] * (way != FLOAT)
                break
            # Without room to spare, it is still worth a lowering to do without the next way.
            if (own := self._trial(moves).candidate).passes and not self._trials.goal.max_bytes:
                first.append(own)
            whole = (*moves, *(self._ranked(moves, way) if way == FLOAT else [Move(way, ())]))
            has_more_bits = way != FLOAT and target.using(way).precision != target.precision
            if has_more_bits and not self._is_done(whole):
                # With steps to spare, it is best to clip nothing.
                uncalibrated = (it for it in whole if it.way not in CALIBRATIONS)
                whole = self._better(whole, (*uncalibrated, Move("min_max", ())))
            if self._is_done(whole) and not self._trials.goal.max_bytes:
                safer.append(whole)
                moves = self._fewest(moves, self._ranked(moves, way), whole)
            else:
                moves = self._better(moves, whole)
        # A file of weights is one more thing to keep, so it has to earn its place.
        if (plain := self._untuned(moves)) != moves and self._trials.deadline.has_time:
            moves = plain if self._is_done(plain) else self._better(plain, moves)
        chosen = self._trial(moves).candidate
        others = (it for it in dict.fromkeys(safer) if it != moves)
        return [
            *(it for it in first if it.moves != chosen.moves),
            chosen,
            *(self._trials.untried(it, chosen.size - self._trials.overhead) for it in others),
        ]

    def _recalibrated(self, moves: Moves) -> Moves:
        start = tuple(it for it in moves if it.way not in CALIBRATIONS)
        for method in CALIBRATIONS:
            if not (self._is_done(moves) or Move(method, ()) in moves):
                moves = self._better(moves, (*start, Move(method, ())))
        return moves

    def _with_tuned_weights(self, moves: Moves) -> Moves:
        """Equalized where that helps, and then rounded so that the errors cancel."""
        simulator, grids = self._trials.simulator, self._grids(())
        modules = simulator.float_modules()
        # Methods may share a layer, which each would change in its own way.
        if not grids or len(modules) > 1:
            return moves
        ((method, module),), moments = modules.items(), observe(simulator, modules)[0]
        # One scale for a whole weight was only a way around its idle channels.
        start = tuple(it for it in moves if it.way != "per_tensor")

        def having(changes: Changes) -> Moves:
            return (*start, self._trials.move_for({method: changes})) if changes else start

        def with_values(changes: Changes, seen: Mapping[Node, Moments], change: _Change) -> Changes:
            weights = changed_modules(simulator, {method: changes})[method].state_dict()
            own = [it for it in seen if _has_its_own_weight(it, weights)]
            found = (change(it, weights, seen[it]) for it in counted(own, "layer"))
            values = {name: value for it in found for name, value in it.items()}
            return replace(changes, values=changes.values | values)

        def regrid(layer: Node, weights: Mapping[str, Any], seen: Moments) -> dict[str, Any]:
            grid = grids.get(get_tag(layer, HANDLE))
            fits = grid and grid.weight.numel() == layer.all_input_nodes[1].meta["val"].numel()
            return regridded(layer, weights, grid, seen) if grid and fits else {}

        copies = {it: copy.deepcopy(it) for it in moments.values()}
        equalized = {layer: copies[it] for layer, it in moments.items()}
        has_one_scale = any(it.scales.numel() < len(it.weight) for it in grids.values())
        rule = by_weights if has_one_scale else by_activations(_EQUALIZING)
        changes = with_values(Changes(), moments, lifted)
        best = having(changes)
        if rescaled := rescale(module, equalized, rule):
            other = having(rescaled := with_values(rescaled, equalized, lifted))
            if self._better(best, other) == other:
                best, changes, moments = other, rescaled, equalized
        grids = self._grids(best)
        tuned = having(with_values(changes, moments, regrid))
        # What it gains may only show once the activations have more bits.
        old, new = (self._trial(it).candidate.level_db for it in (start, tuned))
        return tuned if new > old - _WORTH_DB or new < _RUINED_DB else moves

    def _grids(self, moves: Moves) -> dict[int, Grid]:
        roundings = self._model(moves).roundings
        return {handle: it.grid for it in roundings if it.grid for handle in it.handles}

    def _untuned(self, moves: Moves) -> Moves:
        return tuple(it for it in moves if it not in self._trials.weights)

    def _is_done(self, moves: Moves) -> bool:
        has_room = self._trial(moves).has_room and not self._trials.goal.max_bytes
        return has_room or not self._trials.deadline.has_time

    def _better(self, moves: Moves, other: Moves) -> Moves:
        old, new = self._trial(moves).candidate, self._trial(other).candidate
        is_better = new.level_db > old.level_db + _WORTH_DB or new.passes > old.passes
        is_better |= self._trial(other).has_room > self._trial(moves).has_room
        return other if is_better and new.size <= max(self._trials.most_bytes, old.size) else moves

    def _regrained(self, way: str) -> Moves:
        """One scale for a whole weight only helps where a tiny one leaves its bias no range."""
        if way != "per_tensor":
            return (Move(way, ()),)
        return tuple(
            Move(way, it.handles) for it in self._model(()).roundings if it.is_clipped_bias
        )

    def _ranked(self, moves: Moves, way: str) -> list[Move]:
        """The most harmful tensors first. For float, as many as the size and the delegate allow."""
        roundings, found, handles = self._probed(moves), list[Move](), set[int]()
        size, target = self._trial(moves).candidate.size, self._backend.target
        is_costly = way == FLOAT and target.float_needs_cpu
        most = _MOST_ON_CPU * len(self._operators) if is_costly else len(self._operators)
        for rounding in roundings:
            more = handles | {*rounding.handles}
            freed = sum(it.saved_bytes for it in roundings if more.issuperset(it.handles))
            fits = way != FLOAT or size + freed <= self._trials.most_bytes
            if more != handles and fits and len(more) <= max(most, len(rounding.handles)):
                handles = more
                found.append(Move(way, rounding.handles))
        return found

    def _fewest(self, moves: Moves, ranked: Sequence[Move], whole: Moves) -> Moves:
        def middle(too_few: int, enough: int) -> int | None:
            is_open = enough > too_few * _CLOSE_ENOUGH and self._trials.deadline.has_time
            return round(math.sqrt(max(too_few, 1) * enough)) if is_open else None

        def has_room(count: int) -> bool:
            return self._trial((*moves, *ranked[:count])).has_room

        _, count = narrow(0, len(ranked) + 1, has_room, middle)
        return whole if count > len(ranked) else (*moves, *ranked[:count])

    def _probed(self, moves: Moves) -> list[Rounding]:
        model = self._model(moves)
        if not any(it.harm for it in model.roundings):
            self._trials.simulator.probe(model.modules)
        return sorted((it for it in model.roundings if it.handles), key=lambda it: -it.harm)

    def _simulate(self, moves: Moves) -> Simulation:
        model = self._model(moves)
        return self._trials.judge(model.modules, self._trials.untried(moves, model.size))

    def _calibrated(self, moves: Moves) -> Calibrated:
        backend = self._backend.for_method(self._backend.method)
        backend.target = amend(backend.target, moves, self._operators, (), False)
        changes = next(filter(None, map(self._trials.weights.get, moves)), {})
        return Calibrated(self._trials.simulator, backend, changes)


def _has_its_own_weight(layer: Node, weights: Mapping[str, Any]) -> bool:
    weight = layer.all_input_nodes[1]
    return weight.target in weights and len(weight.users) == 1
