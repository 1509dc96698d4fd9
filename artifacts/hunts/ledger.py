"""The store's findings, as one hunt changes them. Each change is stored at once."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from opgap.artifacts.hunts.findings import Cause, Finding
from opgap.artifacts.hunts.folder import HuntFolder, findings_in, new_finding_id, save_finding


class Ledger:
    def __init__(self, run: HuntFolder) -> None:
        self._run, self._before = run, {it.id: it for it in findings_in(run.store)}
        self._now, self._failing = {**self._before}, set[str]()
        self._doubtful: Counter[Cause] = Counter()
        """How often each was met that no script has confirmed."""

    def causes(self) -> list[Cause]:
        """A fixed one may come back in another form, which needs a script of its own."""
        return [*self._open(), *self._doubtful]

    def first_seen_on(self, target: str) -> list[str]:
        return [it.id for it in self._now.values() if it.target == target]

    def meet(self, cause: Cause, release: str) -> bool:
        """Whether it is new."""
        if finding := next(filter(cause.is_same_as, self._open()), None):
            self.note(finding.id, release, True)
            return False
        same = next(filter(cause.is_same_as, self._doubtful), None)
        self._doubtful[same or cause] += 1
        return same is None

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
        self._failing.add(finding.id)
        return finding

    def note(self, finding: str, release: str, fails: bool) -> None:
        self._now[finding] = save_finding(self._run.store, self._now[finding].seen(release, fails))
        self._failing |= {finding} if fails else set()

    def news(self) -> dict[str, Any]:
        """Those fields of a `Hunt`."""
        failing = [it for it in self._now.values() if it.id in self._failing]
        was_open = {it.id for it in self._before.values() if not it.fixed_in}
        is_back = {it.id for it in failing if not it.fixed_in} - was_open
        return {
            "findings": failing,
            "new": [it.id for it in failing if it.id not in self._before or it.id in is_back],
            "fixed": [it for it in self._now.values() if it.fixed_in and it.id in was_open],
            "unconfirmed": [*self._doubtful],
        }

    def _open(self) -> list[Finding]:
        return [it for it in self._now.values() if it.id in self._failing or not it.fixed_in]
