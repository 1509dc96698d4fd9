"""Gives each linear layer and embedding as few bits as the limits allow."""

import bisect
import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from opgap.configs.backend_target import BackendTarget
from opgap.configs.overrides import EVERY_OPERATOR, FLOAT, LAYER_WAYS, SMOOTH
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
_CLEAR_DB = 20.0
_SMALLER = (0.97, 0.9)


class ByLayer:
    def __init__(self, trials: Trials, target: BackendTarget, may_smooth: bool, bits: int) -> None:
        """`bits` are the fewest that the cell's own weights have."""
        self._trials, self._ways, self._may_smooth = trials, target.layer_ways, may_smooth
        self._own_bits = bits
        in_float = (it for it in target.overrides if it.use == FLOAT and it.ops != EVERY_OPERATOR)
        kept = [*map(chosen_by, (*in_float, *target.rules.keep_on_cpu))]
        self._layers = functools.partial(
            Layers, trials.simulator, lambda node: any(it(node) for it in kept)
        )
        self._model, self._moves = self._layers(), list[Move]()
        self._trial = functools.cache(self._simulate)

    @property
    def least_bytes(self) -> float:
        """With 8 bits for each layer."""
        layers = sum(layer.weight.numel() for layer in self._model.layers)
        return self._model.other_bytes + self._trials.overhead + layers if layers else math.inf

    def search_alike(self, ways: Collection[str]) -> list[Candidate]:
        """The smallest choice with one of these ways for all layers of a kind, rounded as usual."""
        options = [[*it.plain(ways), it.in_float] for it in self._model.layers]
        ways = [it for it in ways if any(it == one.way for own in options for one in own)]
        kinds = [[it for it in ways if LAYER_WAYS[it].op == op] for op in ("linear", "embedding")]
        choices = {
            each: tuple(next((it for it in own if it.way in each), own[-1]) for own in options)
            for each in itertools.product(kinds[0] or [FLOAT], [*kinds[1], FLOAT])
        }
        for each in sorted(choices, key=lambda it: self._size(choices[it])):
            if (trial := self._trial(choices[each])).has_room:
                moves = Move(ONLY_LAYERS, ()), *(Move(it, ()) for it in each if it != FLOAT)
                taken = self._trials.untried(moves, 0).moves
                return [replace(trial.candidate, moves=taken)]
        return [trial.candidate]

    def search(self) -> list[Candidate]:
        """The choice, and what to fall back on. Only a limit on size takes bits away."""
        trials, most = self._trials, self._trials.most_bytes
        bits = 4 if trials.goal.max_bytes else self._own_bits
        ways = [it for it in self._ways if LAYER_WAYS[it].bits >= bits]
        if bits == 8 and trials.goal.may_guess:
            # That mostly holds, and needs no calibration.
            plain = tuple(min([*it.plain(ways), it.in_float]) for it in self._model.layers)
            trial = self._trial(plain)
            # A metric that holds by luck would cost a lowering, and the samples set aside.
            if trial.has_room and trial.candidate.level_db >= _CLEAR_DB:
                return [replace(trial.candidate, is_guess=True)]
        self._trial.cache_clear()
        del self._model
        self._model = self._layers(bits)
        options = self._model.options(ways, self._may_smooth, trials.deadline)
        self._moves, rest = [trials.move_for(self._model.changes)], self._size(())
        if trials.goal.max_bytes:
            fitting = (best_within(options, most * it - rest) for it in (1, *_SMALLER))
            chosen, *others = dict.fromkeys(fitting)
        else:
            path = enumerate(upgrades(options))
            chosen, *others = self._enough(
                [it for at, it in path if not at or self._size(it) <= most]
            )
        self._model.keep_steps([chosen, *others])
        trials.notes += self._tied_table(chosen)
        return [self._trial(chosen).candidate, *map(self._untried, others)]

    def _enough(self, path: Sequence[Choice]) -> list[Choice]:
        chosen = path[0] if self._trial(path[0]).has_room else self._smallest(path)
        harms = (_harm(chosen) * 10 ** (-it / 10) for it in _SAFER_DB)
        safer = (next((it for it in path if _harm(it) <= harm), path[-1]) for harm in harms)
        return [chosen, *(it for it in dict.fromkeys(safer) if self._size(it) > self._size(chosen))]

    def _tied_table(self, choice: Choice) -> Iterator[str]:
        sizes = defaultdict[int, list[int]](list)
        for layer, option in zip(self._model.layers, choice, strict=True):
            sizes[layer.weight.data_ptr()] += [option.size] * (option.way != FLOAT)
        if twice := sum(min(it) for it in sizes.values() if len(it) > 1):
            yield (
                f"The embedding and the head share one table, and a .pte has to hold two, since"
                f" XNNPACK keeps its own. That costs {twice:,} bytes."
            )

    def _smallest(self, path: Sequence[Choice]) -> Choice:
        """Or else the last. A bisection by size, which starts low, where the answer mostly is."""
        sizes = [*map(self._size, path)]

        def middle(small: int, enough: int) -> int | None:
            low = sizes[small]
            if sizes[enough] <= low * _CLOSE_ENOUGH or not self._trials.deadline.has_time:
                return None
            aim = min(math.sqrt(low * sizes[enough]), low * _LONGEST_STRIDE)
            return bisect.bisect(sizes, aim)

        found = narrow(0, len(path) - 1, lambda at: self._trial(path[at]).has_room, middle)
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
        pairs = zip(self._model.layers, choice, strict=True)
        is_tuned = any(self._model.changes.values()) or any(
            it.way in own.steps for own, it in pairs
        )
        moves += self._moves if is_tuned else ()
        return self._trials.untried(moves, self._size(choice) - self._trials.overhead)

    def _size(self, choice: Choice) -> int:
        return self._trials.overhead + self._model.other_bytes + sum(it.size for it in choice)


def upgrades(options: Sequence[Sequence[Option]]) -> Iterator[Choice]:
    """From the smallest model to the float one, each step taking away most harm for its bytes."""
    ladders = [_worthwhile(own) for own in options]
    choice = [ladder[0] for ladder in ladders]
    yield tuple(choice)
    for at, option in _steps(ladders):
        choice[at] = option
        yield tuple(choice)


def best_within(options: Sequence[Sequence[Option]], most_bytes: float) -> Choice:
    """Or else the smallest. The path may stop far short, before a layer as large as a head."""
    ladders = [_worthwhile(own) for own in options]
    steps = _steps(ladders)

    def filled(first: Sequence[tuple[int, Option]]) -> tuple[Choice, list[tuple[int, Option]]]:
        choice, left_out = [ladder[0] for ladder in ladders], []
        spare = most_bytes - sum(it.size for it in choice)
        for at, option in (*first, *steps):
            if 0 < (more := option.size - choice[at].size) <= spare:
                choice[at], spare = option, spare - more
            elif more > 0:
                left_out.append((at, option))
        return tuple(choice), left_out

    without, left_out = filled(())
    return min(without, filled(left_out[:1])[0], key=_harm)


def _steps(ladders: Sequence[Sequence[Option]]) -> list[tuple[int, Option]]:
    pairs = ((at, pair) for at, own in enumerate(ladders) for pair in itertools.pairwise(own))
    return [it[1:] for it in sorted((-_gain(*pair), at, pair[1]) for at, pair in pairs)]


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
