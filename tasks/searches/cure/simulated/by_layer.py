"""Gives each linear layer and embedding as few bits as the limits allow."""

import bisect
import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace

from opgap.configs.overrides import EVERY_OPERATOR, FLOAT, LAYER_WAYS, SMOOTH
from opgap.configs.targets import BackendTarget
from opgap.tasks.engine.quantize.overrides import chosen_by
from opgap.tasks.searches.cure.changes import Move
from opgap.tasks.searches.cure.plan import Candidate
from opgap.tasks.searches.cure.simulated.layers import Layers, Option
from opgap.tasks.searches.cure.simulated.trials import Simulation, Trials
from opgap.tasks.searches.cure.ways import ONLY_LAYERS
from opgap.tasks.searches.subsets import narrow

Choice = tuple[Option, ...]
"""One for each layer."""
_CLOSE_ENOUGH, _LONGEST_STRIDE = 1.06, 1.4
_SAFER_DB = (4.0, 10.0)
_SMALLER = (0.97, 0.9)


class ByLayer:
    def __init__(self, trials: Trials, target: BackendTarget, may_smooth: bool) -> None:
        self._trials, self._ways, self._may_smooth = trials, target.layer_ways, may_smooth
        self._own_bits = 8 if target.is_calibrated else 4
        in_float = (it for it in target.overrides if it.use == FLOAT and it.ops != EVERY_OPERATOR)
        kept = [*map(chosen_by, (*in_float, *target.rules.keep_on_cpu))]
        self._model = Layers(trials.simulator, lambda node: any(it(node) for it in kept))
        self._trial = functools.cache(self._simulate)

    @property
    def least_bytes(self) -> float:
        """With 8 bits for each layer."""
        layers = sum(layer.weight.numel() for layer in self._model.layers)
        return self._model.other_bytes + self._trials.overhead + layers if layers else math.inf

    @functools.cached_property
    def _options(self) -> list[list[Option]]:
        return self._model.options(self._ways, self._may_smooth)

    def search_alike(self, ways: Collection[str]) -> list[Candidate]:
        """The smallest choice with one of these ways for all layers of a kind."""
        ways = [it for it in ways if any(it == one.way for own in self._options for one in own)]
        kinds = [[it for it in ways if LAYER_WAYS[it].op == op] for op in ("linear", "embedding")]
        choices = {
            each: tuple(
                next((it for it in own if it.way in each), own[-1]) for own in self._options
            )
            for each in itertools.product(kinds[0] or [FLOAT], [*kinds[1], FLOAT])
        }
        for each in sorted(choices, key=lambda it: self._size(choices[it])):
            if (trial := self._trial(choices[each])).has_room:
                moves = Move(ONLY_LAYERS, ()), *(Move(it, ()) for it in each if it != FLOAT)
                taken = self._trials.untried(moves, 0).moves
                return [replace(trial.candidate, moves=taken)]
        return [trial.candidate]

    def search(self) -> list[Candidate]:
        """The choice, and what to fall back on."""
        options, most = self._options, self._trials.most_bytes
        if self._trials.goal.max_bytes:
            path = [*upgrades(options)]
            sizes = [*map(self._size, path)]
            best, *smaller = (bisect.bisect(sizes, most * it) - 1 for it in (1, *_SMALLER))
            fallbacks = (self._untried(path[at]) for at in smaller if 0 <= at < best)
            return [self._trial(path[max(best, 0)]).candidate, *fallbacks]
        usual = [[it for it in own if self._has_own_bits(it)] for own in options]
        path = [it for at, it in enumerate(upgrades(usual)) if not at or self._size(it) <= most]
        is_enough = self._trial(path[0]).has_room
        chosen = path[0] if is_enough else self._smallest(path, lambda it: it.has_room, too_small=0)
        safe = chosen
        if usual != options and self._trial(chosen).has_much_room:
            fewer_bits = (it for it in upgrades(options) if self._size(it) < self._size(safe))
            chosen = self._smallest([*fewer_bits, safe], lambda it: it.has_much_room)
        harms = (_harm(safe) * 10 ** (-it / 10) for it in _SAFER_DB)
        safer = (next((it for it in path if _harm(it) <= harm), path[-1]) for harm in harms)
        others = (it for it in dict.fromkeys([safe, *safer]) if self._size(it) > self._size(chosen))
        return [self._trial(chosen).candidate, *map(self._untried, others)]

    def _smallest(
        self, path: Sequence[Choice], suffices: Callable[[Simulation], bool], too_small: int = -1
    ) -> Choice:
        """Or else the last. A bisection by size, which starts low, where the answer mostly is."""
        sizes = [*map(self._size, path)]

        def middle(small: int, enough: int) -> int | None:
            low = sizes[max(small, 0)]
            is_close = sizes[enough] <= low * _CLOSE_ENOUGH
            if (is_close and small >= 0) or not self._trials.deadline.has_time:
                return None
            aim = min(math.sqrt(low * sizes[enough]), low * _LONGEST_STRIDE)
            return 0 if is_close else bisect.bisect(sizes, aim)

        found = narrow(too_small, len(path) - 1, lambda at: suffices(self._trial(path[at])), middle)
        return path[found[1]]

    def _simulate(self, choice: Choice) -> Simulation:
        for layer, option in zip(self._model.layers, choice, strict=True):
            layer.use(option)
        return self._trials.judge(self._model.modules, self._untried(choice))

    def _untried(self, choice: Choice) -> Candidate:
        handles: dict[str, list[int]] = defaultdict(list)
        for layer, option in zip(self._model.layers, choice, strict=True):
            for way in {option.way, *[SMOOTH] * option.is_smoothed} - {FLOAT}:
                handles[way] += layer.handles
        moves = [Move(ONLY_LAYERS, ()), *(Move(it, (*handles[it],)) for it in sorted(handles))]
        return self._trials.untried(moves, self._size(choice) - self._trials.overhead)

    def _size(self, choice: Choice) -> int:
        return self._trials.overhead + self._model.other_bytes + sum(it.size for it in choice)

    def _has_own_bits(self, option: Option) -> bool:
        return option.way == FLOAT or LAYER_WAYS[option.way].bits >= self._own_bits


def upgrades(options: Sequence[Sequence[Option]]) -> Iterator[Choice]:
    """From the smallest model to the float one, each step taking away most harm for its bytes."""
    ladders = [_worthwhile(own) for own in options]
    steps = [
        (-_gain(*pair), at, pair[1])
        for at, ladder in enumerate(ladders)
        for pair in itertools.pairwise(ladder)
    ]
    choice = [ladder[0] for ladder in ladders]
    yield tuple(choice)
    for _, at, option in sorted(steps):
        choice[at] = option
        yield tuple(choice)


def _worthwhile(options: Sequence[Option]) -> list[Option]:
    """The lower convex hull of harm over size."""
    hull: list[Option] = []
    for option in sorted(options):
        if hull and option.harm >= hull[-1].harm:
            continue
        while len(hull) > 1 and _gain(hull[-1], option) >= _gain(*hull[-2:]):
            hull.pop()
        hull.append(option)
    return hull


def _gain(smaller: Option, larger: Option) -> float:
    return (smaller.harm - larger.harm) / (larger.size - smaller.size)


def _harm(choice: Choice) -> float:
    return sum(option.harm for option in choice)
