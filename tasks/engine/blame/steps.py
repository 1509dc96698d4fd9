"""Compares the numbers after each step of a user's lowering, and finds what a pass broke."""

import contextlib
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from executorch.exir import EdgeProgramManager
from torch.export import ExportedProgram
from torch.fx import Node

from opgap.artifacts.report.schema import Culprit, StepGap, StepKind
from opgap.artifacts.tables.rows import HandleRow
from opgap.tasks.backends.base import Backend
from opgap.tasks.backends.lowering import only_program
from opgap.tasks.compat import patches
from opgap.tasks.engine.blame.naming import culprit_of
from opgap.tasks.engine.capture.journal import RecordedSteps
from opgap.tasks.engine.capture.replay import name_of, restore
from opgap.tasks.engine.compare.evidence import Deviation
from opgap.tasks.engine.model.state import seed_everything
from opgap.tasks.engine.partition.partitioner import Stopped
from opgap.tasks.engine.partition.plan import Plan, follow
from opgap.tasks.graphs.evaluation import Evaluation, State
from opgap.tasks.graphs.gaps import Gap, measure, worst
from opgap.tasks.graphs.operators import is_loop, is_quantization, op_name, producer, yields_tensor
from opgap.tasks.graphs.program import Program
from opgap.tasks.graphs.tags import HANDLE, INSERTED, ROLE, get_tag

_CLEAR_FALL_DB = 2.0
_MOST_CULPRITS = 5


@dataclass(frozen=True)
class Fault:
    """Operators that a step changed, with the same inputs before and after it."""

    handles: tuple[int, ...]
    change: Deviation


@dataclass(frozen=True)
class Measured:
    name: str
    kind: StepKind
    outputs: list[Any]
    own: Gap
    """Against the step before."""
    faults: Sequence[Fault] = ()


class Steps:
    """One call, followed through the lowering in PyTorch with the state that each step gives it."""

    def __init__(
        self,
        operators: Sequence[HandleRow],
        earlier: Sequence[Sequence[Any] | State],
        inputs: Sequence[Any],
        written_inputs: Sequence[int],
        eager: list[Any],
        limit_db: float,
        compare: Callable[[Sequence[Any], Sequence[Any]], list[Gap]],
    ) -> None:
        """`earlier` has the inputs of its method's earlier calls, and what other methods wrote."""
        self._earlier, self._written, self._state = earlier, written_inputs, dict[str, Any]()
        self._operators = {row.debug_handle: row for row in operators}
        self._inputs, self._eager, self._limit_db = inputs, eager, limit_db
        self._compare = compare
        self._values: dict[int, torch.Tensor] = {}
        self.measured: list[Measured] = []

    def add(self, name: str, kind: StepKind, program: Program) -> None:
        try:
            state = self._state_in(program)
            outputs, values = self._run(program, state)
            own = self._gap(self._last_outputs, outputs)
        except Exception as error:
            print(f"After {name}, the program does not run in PyTorch: {error}")
            return
        faults = self._faults(program) if kind == "pass" and own.problem(self._limit_db) else ()
        self.measured.append(Measured(name, kind, outputs, own, faults))
        self._values, self._state = values, state

    def add_edge_steps(
        self, backend: Backend, program: ExportedProgram, recorded: RecordedSteps, plan: Plan
    ) -> None:
        """A backend's wrapper counts as the backend. Its passes change layouts along the way."""
        if not recorded.calls[0][0].startswith("executorch.exir:"):
            return
        transform, to_backend = EdgeProgramManager.transform, EdgeProgramManager.to_backend
        functions = [function for function, _, _ in recorded.calls]
        last_pass = max((i for i, it in enumerate(functions) if it == "transform"), default=0)
        # ExecuTorch runs those of an ExecutorchBackendConfig first, on the delegated edge program.
        late_passes = getattr(restore(recorded.config) if recorded.config else None, "passes", ())
        wanted = recorded.calls[: None if late_passes else last_pass]
        delegations = sum(count for _, _, count in wanted)

        def arrive(edge: Any) -> None:
            if all(step.kind != "to_edge" for step in self.measured):
                self.add("to_edge", "to_edge", Program(only_program(edge)))

        def one_by_one(edge: Any, passes: Any, compile_config: Any = None) -> Any:
            arrive(edge)
            unchecked = replace(compile_config or edge.compile_config, _check_ir_validity=False)
            for each in [[it] for it in passes] if isinstance(passes, Sequence) else [passes]:
                edge = transform(edge, each, unchecked)
                name = name_of(each[0] if isinstance(each, list) else each)
                self.add(name, "pass", Program(only_program(edge)))
            return edge

        def delegate(edge: Any, partitioner: Any) -> Any:
            nonlocal delegations
            arrive(edge)
            delegations -= 1
            if delegations < 0:
                raise Stopped
            edge = to_backend(edge, partitioner)
            # What is inside a delegate is out of a later pass's reach.
            left = _results(Program(only_program(edge))).values()
            self._values = {it: value for it, value in self._values.items() if it in left}
            return edge

        with (
            patches.EDGE_TRANSFORM.replaced(one_by_one),
            patches.EDGE_TO_BACKEND.replaced(delegate),
            contextlib.suppress(Stopped),
        ):
            one_by_one(backend.to_edge(program, follow(backend, program, plan)), late_passes)

    def add_device(self, name: str, outputs: list[Any]) -> None:
        own = self._gap(self._last_outputs, outputs)
        self.measured.append(Measured(name, "backend", outputs, own))

    def gaps(self, is_failing: bool, is_random: bool = False) -> tuple[StepGap, ...]:
        totals = [self._gap(self._eager, step.outputs) for step in self.measured]
        below = [bool(gap.problem(self._limit_db)) for gap in totals]
        places = range(len(totals))
        # Below the limit, rounding alone moves the figure a little.
        floors = [
            math.inf,
            *(it.rank_db - _CLEAR_FALL_DB * low for it, low in zip(totals, below, strict=True)),
        ]
        # Every step draws other random numbers, and none is to blame for that.
        falling = (i for i in places if totals[i].rank_db <= floors[i] and not is_random)
        lost = [*filter(self._lost_accuracy, falling)] or [i for i in places if all(below[i:])][:1]
        lost = lost if is_failing else []
        return tuple(
            StepGap(name=step.name, kind=step.kind, sqnr_db=totals[i].sqnr_db, lost_them=i in lost)
            for i, step in enumerate(self.measured)
        )

    def culprits(self, sample: int, call: int) -> Iterator[tuple[Culprit, Deviation | None]]:
        for index, step in enumerate(self.measured):
            if step.kind != "pass" or not self._lost_accuracy(index):
                continue
            advice = f"Correct {step.name}, or leave it out."
            faults: list[Fault | None] = [*step.faults[:_MOST_CULPRITS]]
            for fault in faults or [None]:
                gap = fault.change.gap() if fault else step.own
                what = "its result, on the same inputs" if fault else "the model's outputs"
                finding = f"{step.name} changes {what}: {gap.problem(self._limit_db)}."
                handles = fault.handles if fault else ()
                culprit = culprit_of(
                    self._operators, handles, "pass", finding, advice, sample, step.own.sqnr_db
                )
                details = {"pass_name": step.name, "first_call": call}
                yield culprit.model_copy(update=details), fault.change if fault else None

    @property
    def _last_outputs(self) -> list[Any]:
        return self.measured[-1].outputs if self.measured else self._eager

    def _gap(self, right: Sequence[Any], wrong: Sequence[Any]) -> Gap:
        return worst(self._compare(right, wrong))

    def _state_in(self, program: Program) -> dict[str, Any]:
        state: dict[str, Any] = {}
        for call in self._earlier:
            if not isinstance(call, Mapping):
                call = Evaluation(program, call, state=state).next_state()
            state = {**state, **call}
        return state

    def _run(self, program: Program, state: State) -> tuple[list[Any], dict[int, torch.Tensor]]:
        """Its outputs, and each operator's result by handle."""
        results, values = _results(program), {}

        def keep(node: Node, value: Any, steps: object) -> Any:
            if node in results:
                values[results[node]] = value
            return value

        seed_everything()
        evaluation = Evaluation(program, self._inputs, adjust=keep, state=state)
        return evaluation.outputs(self._written), values

    def _lost_accuracy(self, index: int) -> bool:
        """The device has to confirm it, since a later step may undo what this one did."""
        step, device = self.measured[index], self.measured[-1].outputs
        before = self.measured[index - 1].outputs if index else self._eager
        is_confirmed = self._gap(step.outputs, device).rank_db >= self._gap(before, device).rank_db
        is_undone = any(
            not self._gap(before, it.outputs).problem(self._limit_db)
            for it in self.measured[index:]
        )
        was_broken = index and self._gap(self._eager, before).sqnr_db is None
        return is_confirmed and not (is_undone or was_broken)

    def _faults(self, program: Program) -> list[Fault]:
        """The worst first. Each operator gets its inputs as they were before the step."""
        before, results, faults = self._values, _results(program), []
        gone = before.keys() - results.values()
        unexplained = set(gone)

        def compare(node: Node, value: Any, steps: object) -> Any:
            if (handle := results.get(node)) not in before or handle is None:
                return value
            # A pass may fold the operators that follow into this one.
            folded = self._with_followers(handle, gone)
            for count in range(len(folded), 0, -1):
                if not measure(before[folded[count - 1]], value).problem(self._limit_db):
                    unexplained.difference_update(folded[:count])
                    return before[folded[count - 1]]
            right = before[folded[-1]]
            if right.shape != value.shape:
                return value
            dropped = [it for it in self._operators[handle].input_handles if it in unexplained]
            unexplained.difference_update(folded)
            faults.append(Fault(tuple(dropped or folded), Deviation(right, value)))
            return right

        Evaluation(program, self._inputs, adjust=compare, state=self._state).outputs(self._written)
        if not faults and unexplained:
            last = max(unexplained)
            sources = [before[it] for it in self._operators[last].input_handles if it in before]
            faults += [Fault((last,), Deviation(before[last], it)) for it in sources[:1]]
        wrong = [fault for fault in faults if fault.change.gap().problem(self._limit_db)]
        return sorted(wrong, key=lambda fault: fault.change.gap().rank_db)

    def _with_followers(self, handle: int, among: Collection[int]) -> list[int]:
        chain = [handle]
        for other in sorted(among):
            chain += [other] if chain[-1] in self._operators[other].input_handles else []
        return chain


def _results(program: Program) -> dict[Node, int]:
    """The last node of each operator, with its handle."""
    last = {
        get_tag(operator, HANDLE): node
        for node in filter(yields_tensor, program.calls)
        for operator, index in [producer(node)]
        if index == 0 and get_tag(operator, ROLE) != INSERTED and not is_quantization(operator)
        if "call_delegate" not in op_name(operator) and not any(map(is_loop, program.around(node)))
    }
    return {node: handle for handle, node in last.items() if handle is not None}
