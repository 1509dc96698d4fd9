"""A run's folder in the store: its sweep, each cell's progress, the logs and the report."""

import json
import re
import secrets
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import TypeVar

from opgap.artifacts.formats import FORMAT, Record, StoreError, require_known_format
from opgap.artifacts.progress import Progress, report_cell
from opgap.artifacts.report import Report
from opgap.artifacts.store import Store
from opgap.configs.errors import NotFoundError, suggest
from opgap.configs.sweep import Sweep

RUNS = "runs"
LATEST = "latest"
_HEADER = "run.json"
_REPORT = "report.json"
_LONGEST_LOG_NAME = 120
RecordT = TypeVar("RecordT", bound=Record)


class Header(Record):
    """What is known when a run starts."""

    format: int = FORMAT
    parent: str | None
    flow_run_id: str | None
    started: datetime
    sweep: Sweep


@dataclass(frozen=True)
class RunFolder:
    store: Store
    id: str

    @classmethod
    def create(
        cls, store: Store, sweep: Sweep, flow_run_id: str | None, parent: str | None = None
    ) -> "RunFolder":
        started = datetime.now(UTC)
        # Ids sort by time, also within one second.
        suffix = f"{started.microsecond >> 12:02x}{secrets.token_hex(2)}"
        run = cls(store, f"{started:%Y%m%d-%H%M%S}-{suffix}")
        run._save(
            _HEADER, Header(parent=parent, flow_run_id=flow_run_id, started=started, sweep=sweep)
        )
        return run

    @classmethod
    def all(cls, store: Store) -> list["RunFolder"]:
        """Oldest first."""
        return [cls(store, name) for name in store.names(RUNS) if not name.startswith(".")]

    @classmethod
    def find(cls, store: Store, name: str | None = None) -> "RunFolder":
        """The run whose id is `name`, or starts or ends with it. By default, the latest."""
        runs = cls.all(store)
        if name in (None, LATEST):
            latest = next((run for run in reversed(runs) if run.exists()), None)
            if latest:
                return latest
        if not runs or name is None or name == LATEST:
            raise NotFoundError(
                f"The store {store.location} has no runs. Start one with 'opgap run', or choose"
                " another store with --store."
            )
        matches = [run for run in runs if run.id.startswith(name) or run.id.endswith(name)]
        if len(matches) > 1:
            raise NotFoundError(f"'{name}' fits {len(matches)} runs. Give more of the id.")
        if not matches:
            raise NotFoundError(f"No run '{name}'. {suggest(name, (run.id for run in runs[::-1]))}")
        return matches[0]

    @property
    def folder(self) -> str:
        return f"{RUNS}/{self.id}"

    def exists(self) -> bool:
        return self.store.read(f"{self.folder}/{_HEADER}") is not None

    def header(self) -> Header:
        header = self._load(_HEADER, Header)
        if header is None:
            raise NotFoundError(f"Run {self.id} stopped before it stored anything.")
        return header

    def progress(self, cell_index: int) -> Progress:
        return self._load(f"cells/{cell_index}.json", Progress) or Progress()

    def save_progress(self, cell_index: int, progress: Progress) -> None:
        self._save(f"cells/{cell_index}.json", progress)

    def save_log(self, title: str, text: str) -> str:
        """Stores a log, and returns where users find it."""
        name = re.sub(r"[^A-Za-z0-9_.-]+", "_", title).strip("_.")[-_LONGEST_LOG_NAME:]
        relative = f"{self.folder}/logs/{name}.{secrets.token_hex(2)}.log"
        self.store.write(relative, text.encode(errors="replace"))
        return self.store.uri(relative)

    def report(self) -> Report:
        """With paths for where the store is now. A run that was cut short has a report too."""
        header = self.header()
        stored = self._load(_REPORT, Report)
        return Report(
            run=self.id,
            parent=header.parent,
            flow_run_id=header.flow_run_id,
            sweep=header.sweep.name,
            started=header.started,
            finished=stored.finished if stored else None,
            cells=tuple(
                report_cell(self.store, cell, self.progress(index))
                for index, cell in enumerate(header.sweep.cells())
            ),
        )

    def finish(self) -> Report:
        report = self.report().model_copy(update={"finished": datetime.now(UTC)})
        self._save(_REPORT, report)
        return report

    def _save(self, name: str, record: Record) -> None:
        self.store.write(f"{self.folder}/{name}", record.model_dump_json(indent=1).encode())

    def _load(self, name: str, kind: type[RecordT]) -> RecordT | None:
        relative = f"{self.folder}/{name}"
        content = self.store.read(relative)
        if content is None:
            return None
        try:
            fields = json.loads(content)
            require_known_format(fields["format"], self.store.uri(relative))
            return kind.model_validate(fields)
        except (ValueError, KeyError, TypeError):
            raise StoreError(
                f"{self.store.uri(relative)} is damaged. Delete it, or choose another run."
            ) from None
