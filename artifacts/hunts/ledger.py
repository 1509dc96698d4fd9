"""The store's findings, as one hunt changes them. Each change is stored at once."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from opgap.artifacts.hunts.findings import Cause, Finding
from opgap.artifacts.hunts.folder import HuntFolder, findings_in, new_finding_id, save_finding


class Ledger:
    def __init__(self, run: HuntFolder) -> None:
        self._run, self._before = run, {it.id: it for it in findings_in(run.store)}
        self._now, self._failing = {**self._before}, set[tuple[str, str]]()
        self._doubtful: Counter[Cause] = Counter()
        """How often each was met that no script has confirmed."""

    def causes(self, release: str) -> list[Cause]:
        return [*self._open(release), *self._doubtful]

    def first_seen_on(self, target: str) -> list[str]:
        return [it.id for it in self._now.values() if it.target == target]

    def meet(self, cause: Cause, release: str) -> bool:
        """Counts it, if it is known."""
        if finding := next(filter(cause.is_same_as, self._open(release)), None):
            self.note(finding.id, release, True)
        elif same := next(filter(cause.is_same_as, self._doubtful), None):
            self._doubtful[same] += 1
        else:
            return False
        return True

    def await_script(self, cause: Cause) -> None:
        self._doubtful[cause] += 1

    def add(self, cause: Cause, target: str, release: str, files: Mapping[str, bytes]) -> Finding:
        finding = Finding(
            **dict(cause),
            id=new_finding_id(cause),
            target=target,
            first_run=self._run.id,
            count=self._doubtful.pop(cause),
            fails_in={release: True},
        )
        self._now[finding.id] = save_finding(self._run.store, finding, files)
        self._failing.add((finding.id, release))
        return finding

    def note(self, finding: str, release: str, fails: bool) -> None:
        # Two environments may have one release.
        if fails or (finding, release) not in self._failing:
            seen = self._now[finding].seen(release, fails)
            self._now[finding] = save_finding(self._run.store, seen)
        self._failing |= {(finding, release)} if fails else set()

    def report(self) -> dict[str, Any]:
        """Those fields of a `Hunt`."""
        failing = [it for it in self._now.values() if it.id in dict(self._failing)]
        was_open = {it.id for it in self._before.values() if not it.fixed_in}
        new = [it for it in failing if not it.is_reported or not (it.fixed_in or it.id in was_open)]
        for finding in new:
            save_finding(self._run.store, finding.model_copy(update={"is_reported": True}))
        return {
            "findings": failing,
            "new": [it.id for it in new],
            "fixed": [it for it in self._now.values() if it.fixed_in and it.id in was_open],
            "unconfirmed": [*self._doubtful],
        }

    def _open(self, release: str) -> list[Finding]:
        """A fault like one that is fixed there is another, and needs a script of its own."""
        return [it for it in self._now.values() if it.fails_in.get(release, not it.fixed_in)]
