"""Takes a hunt from its start to its result: rounds on each target, and a script for each lead."""

import contextlib
import queue
import secrets
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from importlib import metadata
from typing import Any

from opgap.artifacts.hunts import folder as stored
from opgap.artifacts.hunts.experience import Experience
from opgap.artifacts.hunts.folder import HUNTS, Hunt, Hunted, HuntFolder
from opgap.artifacts.hunts.ledger import Ledger
from opgap.artifacts.hunts.wording import finding_text, support_sections
from opgap.artifacts.pages.markdown import render
from opgap.artifacts.runs.progress import Progress
from opgap.artifacts.store.results import NotRun
from opgap.configs.environments import Environment
from opgap.configs.errors import OpgapError
from opgap.configs.hunt import HuntRequest, as_stock, why_no_hunt
from opgap.configs.sweep import Sweep
from opgap.flows.executor import Executor
from opgap.tasks.searches.deadline import Deadline
from opgap.tasks.searches.hunt import task
from opgap.tasks.searches.hunt.plan import Catch, Checked, Lead, Round
from opgap.tasks.stages.context import RunContext
from opgap.tasks.stages.driver import Task
from opgap.tasks.stages.pool import POOL
from opgap.tasks.stages.work import Outcome, Work

# Short at first, when rounds side by side would each reduce the same common faults.
_SHORTEST_ROUND_SECONDS, _LONGEST_ROUND_SECONDS = 20.0, 90.0
_SHARE_FOR_LAST_SCRIPTS, _MOST_FOR_LAST_SCRIPTS = 0.1, 30.0
_MOST_LOST_ROUNDS = 3


@dataclass(eq=False)
class _Ground:
    """One target in one environment."""

    work: Work
    not_run_reason: str | None
    ran_on: str | None = None
    experience: Experience = field(default_factory=Experience)
    counts: Counter[str] = field(default_factory=Counter)
    seconds: float = 0.0
    lost_rounds: int = 0

    @property
    def release(self) -> str:
        return self.work.toolchain.versions["executorch"]

    @property
    def subject(self) -> object:
        return self.work.cell.target.lowering_options(), self.work.toolchain.versions

    def report(self) -> Hunted:
        return Hunted(
            target=self.work.cell.target.name,
            environment=self.work.described(self.work.cell.target.environment),
            ran_on=self.ran_on,
            not_run_reason=self.not_run_reason,
            support=(*self.experience.support(),),
            **self.counts,
        )


class Hunting:
    def __init__(
        self,
        run: HuntFolder,
        request: HuntRequest,
        sweep: Sweep,
        here: Executor,
        anywhere: Executor,
    ) -> None:
        self._run, self._request, self._here, self._anywhere = run, request, here, anywhere
        self._seed = secrets.randbelow(1 << 31) if request.seed is None else request.seed
        seconds = 60 * request.minutes
        self._seconds = seconds - min(_SHARE_FOR_LAST_SCRIPTS * seconds, _MOST_FOR_LAST_SCRIPTS)
        self._deadline = Deadline(self._seconds)
        context = replace(
            RunContext.of(run, sweep, request.folder), may_upgrade=True, warms_up=True
        )
        self._grounds = [
            _Ground(Work(context, "lower", (as_stock(it),), Progress()), why_no_hunt(it))
            for it in sweep.cells()
        ]
        self._context, self._catalog = (
            context,
            f"{HUNTS}/samples-torch-{metadata.version('torch')}.pt",
        )
        self._findings = Ledger(run)
        self._waiting: deque[Callable[[], None]] = deque()
        self._ended: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._running, self._rounds, self._has_catalog = 0, 0, False
        self._warnings: list[str] = []

    @property
    def percent(self) -> int:
        return min(int(100 - 100 * self._deadline.seconds_left / self._seconds), 100)

    def hunt(self) -> Hunt:
        self._has_catalog = self._catalog.removeprefix(f"{HUNTS}/") in self._run.store.names(HUNTS)
        if not self._has_catalog:
            self._collect_samples()
        self._waiting += (partial(self._check, it) for it in self._grounds if not it.not_run_reason)
        try:
            while self._submit_more():
                with contextlib.suppress(queue.Empty):
                    self._ended.get(timeout=1)()
                self._context.require_going_on()
        except BaseException:
            POOL.cancel(self._run.id)
            raise
        targets = tuple(it.report() for it in self._grounds)
        result = Hunt(
            run=self._run.id,
            seed=self._seed,
            minutes=self._request.minutes,
            targets=targets,
            warnings=(*dict.fromkeys(self._warnings),),
            support_table=self._run.store.uri(self._run.support_table),
            **self._findings.report(),
        )
        self._run.end(result, render(support_sections(targets)))
        return result

    def _submit_more(self) -> bool:
        """False once nothing is left to wait for."""
        while self._running < self._anywhere.capacity:
            ready = [it for it in self._grounds if it.ran_on and not it.not_run_reason]
            # Each target gets a round, however long the start has taken.
            ready = [it for it in ready if self._deadline.has_time or not it.seconds]
            if self._waiting:
                self._waiting.popleft()()
            elif ready and self._has_catalog:
                self._start_round(min(ready, key=lambda it: it.seconds))
            else:
                break
        return self._running > 0

    def _submit(
        self, step: Task, work: Work, done: Callable[[Any], None], failed: Callable[[str], None]
    ) -> None:
        # As in a sweep, an environment is at this machine.
        executor = self._anywhere if work.cell.environment == Environment() else self._here

        def collect(future: Any) -> None:
            self._running -= 1
            self._context.require_going_on()
            outcome = executor.outcome(future)
            if not isinstance(outcome, Outcome):
                failed(str(outcome))
            elif isinstance(outcome.result, NotRun):
                failed(outcome.result.reason)
            else:
                done(outcome.result)

        self._running += 1
        executor.submit(step, work).add_done_callback(
            lambda it: self._ended.put(partial(collect, it))
        )

    def _collect_samples(self) -> None:
        """In opgap's own environment, so that every other is given the same graphs."""

        def done(_: None) -> None:
            self._has_catalog = True

        def failed(why: str) -> None:
            raise OpgapError(f"torch's samples of its operators could not be read. {why}")

        work = self._grounds[0].work
        own = replace(work, cells=(replace(work.cell, environment=Environment()),))
        self._submit(
            Task("samples", partial(task.collect_samples, file=self._catalog)), own, done, failed
        )

    def _check(self, ground: _Ground) -> None:
        def done(checked: Checked) -> None:
            ground.ran_on = checked.ran_on
            ground.experience = stored.experience_of(self._run.store, ground.subject)
            for finding, fails in checked.fails.items():
                self._findings.note(finding, ground.release, fails)

        known = self._findings.first_seen_on(ground.work.cell.target.plain_name)
        step = Task("known", partial(task.check_again, findings=known))
        self._submit(step, ground.work, done, partial(setattr, ground, "not_run_reason"))

    def _start_round(self, ground: _Ground) -> None:
        def done(catch: Catch) -> None:
            ground.counts += catch.counts
            ground.experience.add(catch.experience)
            ground.lost_rounds = 0
            stored.save_experience(self._run.store, ground.subject, ground.experience)
            for lead in catch.leads:
                if not self._findings.meet(lead.cause, ground.release):
                    self._findings.await_script(lead.cause)
                    self._waiting.append(partial(self._confirm, ground, lead))
            for cause in catch.met:
                self._findings.meet(cause, ground.release)
            ground.work.tell(
                f"{ground.counts['graphs']:,} graphs so far, {self.percent}% of the time"
            )

        def failed(why: str) -> None:
            ground.lost_rounds += 1
            ground.not_run_reason = why if ground.lost_rounds >= _MOST_LOST_ROUNDS else None
            self._warnings.append(
                f"A round on {ground.work.cell.target.name} was lost: {why.splitlines()[0]}"
            )

        seconds, is_first = self._round_seconds(ground), not ground.seconds
        ground.seconds, self._rounds = ground.seconds + seconds, self._rounds + 1
        # A copy, since this thread adds to it while another sends it.
        known = ground.experience.model_copy(deep=True), self._findings.causes(ground.release)
        plan = Round(f"{self._seed}/{self._rounds}", seconds, self._catalog, *known, is_first)
        self._submit(Task("round", partial(task.hunt, plan=plan)), ground.work, done, failed)

    def _round_seconds(self, ground: _Ground) -> float:
        """As long as all its earlier ones together. The deadline does not cut the first."""
        share = self._seconds * self._anywhere.capacity / len(self._grounds)
        if not ground.seconds:
            return min(_SHORTEST_ROUND_SECONDS, share)
        return min(ground.seconds, _LONGEST_ROUND_SECONDS, share, self._deadline.seconds_left)

    def _confirm(self, ground: _Ground, lead: Lead) -> None:
        def done(files: dict[str, bytes] | None) -> None:
            if files:
                name = ground.work.cell.target.plain_name
                finding = self._findings.add(lead.cause, name, ground.release, files)
                ground.work.tell(f"{finding.backend}: {finding_text(finding)}")
                self._waiting += (
                    partial(self._compare, it, finding.id)
                    for it in self._grounds
                    if it is not ground and it.ran_on and it.work.cell.target.plain_name == name
                )

        def failed(why: str) -> None:
            self._warnings.append(
                f"No script could be written for {lead.cause.title}: {why.splitlines()[0]}"
            )

        self._submit(Task("repro", partial(task.confirm, lead=lead)), ground.work, done, failed)

    def _compare(self, ground: _Ground, finding: str) -> None:
        """In another environment than the one that found it."""

        def done(checked: Checked) -> None:
            for fails in checked.fails.values():
                self._findings.note(finding, ground.release, fails)

        step = Task("known", partial(task.check_again, findings=[finding]))
        self._submit(step, ground.work, done, self._warnings.append)
