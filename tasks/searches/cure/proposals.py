"""From what is wrong with a program to the changes that are worth a lowering, cheapest first."""

import itertools
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from opgap.artifacts.report.schema import Culprit
from opgap.artifacts.tables.rows import GapRow, HandleRow
from opgap.configs.backend_target import BackendTarget
from opgap.configs.lowering_options import needed_options
from opgap.configs.overrides import FLOAT, REWRITES
from opgap.tasks.searches.cure.changes import Move
from opgap.tasks.searches.cure.ways import CONTIGUOUS, CPU, INITIALIZE, ONLY_LAYERS, skipping

_FAULTS = ("backend", "interaction", "crash")
# Errors do not quite add up as independent noise, so some room is left.
_HEADROOM_DB = 3.0
_FEW = 0.25
_FAILED_PASS = re.compile(r"when running the '(\w+)' pass")
_HEAVY = re.compile(r"conv|linear|mm\b|matmul|attention")


@dataclass(frozen=True)
class Situation:
    target: BackendTarget
    operators: Mapping[int, HandleRow]
    taken: Sequence[Move]
    culprits: Sequence[Culprit]
    gaps: Sequence[GapRow]
    limit_db: float
    failure: str = ""

    def proposals(self) -> list[list[Move]]:
        """Alternatives, each a list of further moves."""
        return [*self._lowering_changes(), *self._operator_changes()]

    def _lowering_changes(self) -> Iterator[list[Move]]:
        said = " ".join([self.failure, *(it.advice for it in self.culprits)])
        ways = [option.name for option in needed_options(said)]
        passes = [it.pass_name for it in self.culprits if not needed_options(it.advice)]
        passes += _FAILED_PASS.findall(self.failure)
        ways += (skipping(name) for name in passes if name and self.target.lowered_by)
        if moves := [
            Move(way, ()) for way in dict.fromkeys(ways) if Move(way, ()) not in self.taken
        ]:
            yield moves

    def _operator_changes(self) -> list[list[Move]]:
        faults = [culprit for culprit in self.culprits if culprit.cause in _FAULTS]
        choices = [choice for fault in faults if (choice := self._workarounds(fault))]
        if not choices:
            return [moves for moves in self._more_precision() if moves]
        # Every fault takes its first way, then its second, and so on.
        return [
            [move for choice in choices for move in choice[min(turn, len(choice) - 1)]]
            for turn in range(max(map(len, choices)))
        ]

    def _workarounds(self, fault: Culprit) -> list[list[Move]]:
        if fault.reads_unset_buffer:
            return [[Move(INITIALIZE, ())]]
        if fault.misreads_strides:
            return [[Move(CONTIGUOUS, ())]]
        if all(self.operators[handle].writes for handle in fault.handles):
            return []
        used = {move.way for move in self.taken if set(move.handles) & set(fault.handles)}
        is_delegated = any(
            row.partition is not None and row.debug_handle in fault.handles for row in self.gaps
        )
        can_move = self.target.delegates and CPU not in used
        ways = [CPU] if can_move and (is_delegated or not self.gaps) else []
        if not (ways and is_delegated):
            others = (*REWRITES, *(way for way in self.target.finer_ways if way == FLOAT))
            ways += (way for way in others if way not in used)
        # The heavy ones last, where they are the first to be undone.
        handles = sorted(fault.handles, key=lambda it: bool(_HEAVY.search(self.operators[it].op)))
        is_known = is_delegated and self.target.known_fault(
            [self.operators[it].op for it in handles]
        )
        known = [Move(way, ()) for way in self.target.workarounds if is_known]
        return [
            *([move] for move in known if move not in self.taken),
            *([Move(way, (handle,)) for handle in handles] for way in ways),
        ]

    def _more_precision(self) -> Iterator[list[Move]]:
        ladder = self.target.finer_ways or ((CPU,) if self.target.computes_in else ())
        ladder = (FLOAT,) if Move(ONLY_LAYERS, ()) in self.taken else ladder
        groups = [row for row in self.gaps if row.status == "measured"]
        if not (ladder and groups):
            return
        sensitive = self._sensitive(groups)
        moves = [
            Move(ladder[rung], handles)
            for handles in map(self._with_readers, sensitive)
            if handles and (rung := min(self._rung(ladder, it) for it in handles)) < len(ladder)
        ]
        has_finer = ladder[0] in self.target.finer and Move(ladder[0], ()) not in self.taken
        if not has_finer or len(sensitive) <= max(_FEW * len(groups), 2):
            yield moves
        if has_finer:
            yield [Move(ladder[0], ())]

    def _sensitive(self, groups: Sequence[GapRow]) -> list[GapRow]:
        """The worst first, until the error of the others would meet the limit."""
        blamed = {handle for culprit in self.culprits for handle in culprit.handles}

        def noise(row: GapRow) -> float:
            if row.effect_sqnr_db is None:
                return math.inf if blamed.intersection(row.handles) else 0.0
            return 10 ** (-row.effect_sqnr_db / 10)

        ranked = sorted(groups, key=noise)
        allowed = 10 ** (-(self.limit_db + _HEADROOM_DB) / 10)
        harmless = sum(total <= allowed for total in itertools.accumulate(map(noise, ranked)))
        return ranked[min(harmless, len(ranked) - 1) :][::-1]

    def _with_readers(self, row: GapRow) -> tuple[int, ...]:
        """Those that read a narrow tensor would narrow it again as it enters them."""
        own = {handle for handle in row.handles if self.operators[handle].is_compute}
        if row.dtype == "float32" and not self.target.computes_in:
            return tuple(sorted(own))
        readers: dict[int, list[HandleRow]] = defaultdict(list)
        for operator in self.operators.values():
            for source in operator.input_handles:
                readers[source].append(operator)
        pending = [row.debug_handle]
        while pending:
            for reader in readers[pending.pop()]:
                if reader.dtype and reader.debug_handle not in own:
                    own.add(reader.debug_handle)
                    pending += [] if reader.is_compute else [reader.debug_handle]
        return tuple(sorted(own))

    def _rung(self, ladder: Sequence[str], handle: int) -> int:
        reached = (it.way for it in self.taken if handle in it.handles or not it.handles)
        return max((ladder.index(way) + 1 for way in reached if way in ladder), default=0)
