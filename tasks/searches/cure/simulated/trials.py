"""Judges simulated models, with the room that they need to leave for samples not yet seen."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

from opgap.configs.precisions import TokenLimits
from opgap.tasks.engine.comparing.verdict import Judgement
from opgap.tasks.engine.simulating.bench import Bench, Modules
from opgap.tasks.searches.cure.changes import Move
from opgap.tasks.searches.cure.plan import Brief, Candidate

NARROW_DB, WIDE_DB = 1.0, 4.0
"""The second is for fewer bits than the target has, which no one asked for."""
# Above this share of the float size, most weights would not be quantized any more.
_MOST_OF_FLOAT = 0.625
_BYTES_PER_OPERATOR = 400


@dataclass(frozen=True)
class Trial:
    candidate: Candidate
    verdict: Judgement

    def has_room(self, margin_db: float) -> bool:
        verdict, old = self.verdict, self.verdict.criteria
        is_safe = margin_db <= NARROW_DB or all(score.is_safe for score in verdict.scores)
        if not (self.candidate.passes and is_safe):
            return False
        power = 10 ** (-margin_db / 10)
        # Answers flip in step with the error's amplitude, and KL grows with its power.
        flips = [
            1 - (1 - it) * power**0.5 for it in (old.tokens.min_top1_agreement, old.min_agreement)
        ]
        tokens = TokenLimits(flips[0], old.tokens.max_kl * power)
        tighter = replace(
            old, limit_db=old.limit_db + margin_db, tokens=tokens, min_agreement=flips[1]
        )
        return replace(verdict, criteria=tighter).passes


class Trials:
    def __init__(self, bench: Bench, brief: Brief, operators: int, has_half: bool) -> None:
        self.bench, self.brief, self.made = bench, brief, list[Candidate]()
        self.overhead = operators * _BYTES_PER_OPERATOR
        most = int(bench.weight_bytes * (_MOST_OF_FLOAT if has_half else 1)) + self.overhead
        self.most_bytes = brief.max_bytes or most
        self._deadline = time.monotonic() + brief.seconds

    @property
    def has_time(self) -> bool:
        return time.monotonic() < self._deadline

    def untried(self, moves: Sequence[Move], weight_bytes: int) -> Candidate:
        return Candidate((*self.brief.taken, *moves), weight_bytes + self.overhead)

    def judge(self, modules: Modules, candidate: Candidate) -> Trial:
        verdict = self.bench.judge(modules)
        candidate = replace(
            candidate,
            figure=verdict.figure,
            passes=verdict.passes
            and not (self.brief.fails and candidate.moves == self.brief.taken),
            level_db=verdict.level_db,
            by_sample={sample: gap.rank_db for sample, gap in verdict.gaps.items()},
        )
        self.made.append(candidate)
        print(f"{candidate.size:,} bytes: {candidate.figure}, {candidate.level_db:.1f} dB")
        return Trial(candidate, verdict)
