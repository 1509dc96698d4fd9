"""A hunt's folder in the store, and the findings that all hunts share."""

import json
import secrets
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime, timezone
from typing import TypeVar

from opgap.artifacts.files import SCRIPT
from opgap.artifacts.formats import FORMAT, Record, StoreError, require_known_format
from opgap.artifacts.hunts.experience import Experience, Support
from opgap.artifacts.hunts.findings import Cause, Finding
from opgap.artifacts.keys import content_key
from opgap.artifacts.report.environments import EnvironmentReport
from opgap.artifacts.runs.folder import RunFolder, new_run_id
from opgap.artifacts.store.local import Store

HUNTS, GRAPH = "hunts", "graph.pt"
_FINDINGS, _FINDING = f"{HUNTS}/findings", "finding.json"
RecordT = TypeVar("RecordT", bound=Record)


class Hunted(Record):
    """One target in one environment."""

    target: str
    environment: EnvironmentReport
    ran_on: str | None = None
    not_run_reason: str | None = None
    graphs: int = 0
    lowerings: int = 0
    unexplained: int = 0
    """Failures that did not come again, or could not be reduced."""
    support: tuple[Support, ...] = ()
    """From all hunts on this target and release."""


class Hunt(Record):
    format: int = FORMAT
    run: str
    seed: int
    minutes: float
    findings: tuple[Finding, ...]
    """Those that failed in this hunt."""
    new: tuple[str, ...]
    """The ids of those that no earlier hunt had, or that had been fixed."""
    fixed: tuple[Finding, ...]
    unconfirmed: tuple[Cause, ...]
    """Their scripts did not fail."""
    targets: tuple[Hunted, ...]
    warnings: tuple[str, ...]
    support_table: str

    @property
    def fails(self) -> bool:
        return bool(self.new) or not any(it.graphs for it in self.targets)


@dataclass(frozen=True)
class HuntFolder(RunFolder):
    """It has a run's logs, and none of its cells."""

    @classmethod
    def start(cls, store: Store) -> "HuntFolder":
        return cls(store, new_run_id(datetime.now(timezone.utc)))

    @property
    def folder(self) -> str:
        return f"{HUNTS}/{self.id}"

    @property
    def support_table(self) -> str:
        return f"{self.folder}/support.md"

    def result(self) -> Hunt | None:
        return _load(self.store, f"{self.folder}/hunt.json", Hunt)

    def end(self, hunt: Hunt, support_table: str) -> None:
        self.store.write(self.support_table, support_table.encode())
        self._save("hunt.json", hunt)


def findings_in(store: Store) -> list[Finding]:
    """The oldest first."""
    found = (_load(store, finding_file(it, _FINDING), Finding) for it in store.names(_FINDINGS))
    return sorted((_placed(store, it) for it in found if it), key=lambda it: (it.first_run, it.id))


def save_finding(store: Store, finding: Finding, files: Mapping[str, bytes] = {}) -> Finding:
    # The record last, as it makes the finding exist.
    record = finding.model_dump_json(indent=1, exclude={"repro"}).encode()
    for name, content in {**files, _FINDING: record}.items():
        store.write(finding_file(finding.id, name), content)
    return _placed(store, finding)


def finding_file(finding_id: str, name: str) -> str:
    return f"{_FINDINGS}/{finding_id}/{name}"


def new_finding_id(cause: Cause) -> str:
    return "-".join([cause.backend, *cause.ops[-3:], secrets.token_hex(3)])


def experience_of(store: Store, subject: object) -> Experience:
    return _load(store, _experience_file(subject), Experience) or Experience()


def save_experience(store: Store, subject: object, experience: Experience) -> None:
    store.write(_experience_file(subject), experience.model_dump_json().encode())


def _experience_file(subject: object) -> str:
    return f"{HUNTS}/experience/{content_key(subject)}.json"


def _placed(store: Store, finding: Finding) -> Finding:
    return finding.model_copy(update={"repro": store.uri(finding_file(finding.id, SCRIPT))})


def _load(store: Store, relative: str, kind: type[RecordT]) -> RecordT | None:
    if (content := store.read(relative)) is None:
        return None
    try:
        require_known_format((fields := json.loads(content))["format"], store.uri(relative))
        return kind.model_validate(fields)
    except (ValueError, KeyError, TypeError):
        raise StoreError(f"{store.uri(relative)} is damaged. Delete it, and hunt again.") from None
