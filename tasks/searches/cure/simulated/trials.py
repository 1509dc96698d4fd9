"""Judges simulated models, with the room that they need to leave for samples not yet seen."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from opgap.tasks.searches.cure.changes import Move
from opgap.tasks.searches.cure.plan import Candidate, Goal
from opgap.tasks.searches.cure.simulated.simulator import Modules, Results, Simulator
from opgap.tasks.searches.cure.tuning.changes import Changes
from opgap.tasks.searches.cure.ways import with_weights
from opgap.tasks.searches.deadline import Deadline

_SOME_ROOM_DB = 1.0
# Above this share of the float size, most weights would not be quantized any more.
_MOST_OF_FLOAT = 0.625
_BYTES_PER_OPERATOR = 400


@dataclass(frozen=True)
class Simulation:
    candidate: Candidate
    has_room: bool


class Trials:
    def __init__(self, simulator: Simulator, goal: Goal, operators: int, has_half: bool) -> None:
        self.simulator, self.goal, self.made = simulator, goal, list[Candidate]()
        self.overhead = operators * _BYTES_PER_OPERATOR
        most = int(simulator.weight_bytes * (_MOST_OF_FLOAT if has_half else 1)) + self.overhead
        self.most_bytes = goal.max_bytes or most
        self.deadline = Deadline(goal.seconds)
        self.weights: dict[Move, Mapping[str, Changes]] = {}
        """By method, the changes that each of these moves stands for."""
        self.notes: list[str] = []

    def move_for(self, changes: Mapping[str, Changes]) -> Move:
        self.weights[move := Move(with_weights(str(len(self.weights))), ())] = changes
        return move

    def untried(self, moves: Sequence[Move], weight_bytes: int) -> Candidate:
        return Candidate((*self.goal.taken, *moves), weight_bytes + self.overhead)

    def judge(self, modules: Modules, candidate: Candidate) -> Simulation:
        results = self.simulator.outputs(modules)
        verdict = self.simulator.judge(results)
        candidate = replace(
            candidate,
            figure=verdict.figure,
            passes=verdict.passes and not (self.goal.fails and candidate.moves == self.goal.taken),
            level_db=verdict.level_db,
            by_sample={sample: gap.rank_db for sample, gap in verdict.gaps.items()},
        )
        self.made.append(candidate)
        print(f"{candidate.size:,} bytes: {candidate.figure}, {candidate.level_db:.1f} dB")
        # A metric moves in steps, and a little more error would only make it a lottery.
        is_by_metrics = all(check.kind == "metric" or check.part for check in verdict.checks)
        has_room = candidate.passes and (is_by_metrics or self._bears(results, _SOME_ROOM_DB))
        return Simulation(candidate, has_room)

    def _bears(self, results: Results, more_db: float) -> bool:
        gain = 10 ** (more_db / 20)
        verdict = self.simulator.judge(results, gain)
        decisions = (it for it in verdict.checks if it.kind == "decision")
        # Integers have no error to make larger, but flip in step with it.
        most_flips = (1 - verdict.criteria.min_agreement) / gain
        agree = all(1 - verdict.agreements[it.output].share <= most_flips for it in decisions)
        return verdict.passes and agree and all(score.is_safe for score in verdict.scores)
