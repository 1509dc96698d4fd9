"""A run's folder in the store: its sweep, each cell's progress, the logs and the report."""

import contextlib
import json
import re
import secrets
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime, timezone
from typing import TypeVar

from pydantic import Field

from opgap.artifacts.formats import FORMAT, Record, StoreError, require_known_format
from opgap.artifacts.keys import content_key
from opgap.artifacts.migrations import upgrade_progress
from opgap.artifacts.report.schema import Report
from opgap.artifacts.runs.owner import Owner
from opgap.artifacts.runs.progress import Progress, report_cell
from opgap.artifacts.store import leases
from opgap.artifacts.store.local import Store
from opgap.configs.errors import NotFoundError, suggest
from opgap.configs.loading import Request
from opgap.configs.sweep import Sweep

RUNS = "runs"
LATEST = "latest"
_HEADER = "run.json"
_REPORT = "report.json"
_BASELINE = "baseline.json"
_ENDED = "ended"
_LEASE = "lease"
_DIGEST = "digest"
HTML_REPORT = "report.html"
RUN_ID = re.compile(r"\d{8}-\d{6}-[0-9a-f]{6}")
_LONGEST_LOG_NAME = 120
RecordT = TypeVar("RecordT", bound=Record)


class DamagedRecord(StoreError):
    """One of a run's JSON files cannot be read."""


class Header(Record):
    """What is known when a run starts."""

    format: int = FORMAT
    parent: str | None = None
    first_run: str | None = None
    flow_run_id: str | None = None
    started: datetime = Field(default_factory=lambda: datetime.now(timezone.utc))
    owner: Owner = Field(default_factory=Owner.this_process)
    request: Request
    sweep: Sweep
    forced: tuple[str, ...] = ()
    is_fix: bool = False
    is_scheduled: bool = False
    is_late_retry: bool = False
    """Prefect has retried it when the sweep already had a later night, which stays the latest."""


def new_run_id(started: datetime) -> str:
    """Ids sort by time, also within one second."""
    return f"{started:%Y%m%d-%H%M%S}-{started.microsecond >> 12:02x}{secrets.token_hex(2)}"


@dataclass(frozen=True)
class RunFolder:
    store: Store
    id: str

    @classmethod
    def create(
        cls,
        store: Store,
        header: Header,
        inherited: Sequence[Progress] = (),
        baseline: bytes | None = None,
    ) -> "RunFolder":
        run = cls(store, new_run_id(header.started))
        leases.renew(store, f"{run.folder}/{_LEASE}")
        for index, progress in enumerate(inherited):
            run.save_progress(index, progress)
        if baseline:
            store.write(f"{run.folder}/{_BASELINE}", baseline)
        # Last, as it makes the run exist: a rerun killed before this leaves its parent the latest.
        run._save(_HEADER, header)
        return run

    @classmethod
    def all(cls, store: Store) -> list["RunFolder"]:
        """Oldest first."""
        return [cls(store, name) for name in store.names(RUNS) if RUN_ID.fullmatch(name)]

    @classmethod
    def find(cls, store: Store, name: str | None = None) -> "RunFolder":
        """The run whose id is `name`, or starts or ends with it. By default, the latest."""
        runs = cls.all(store)
        if name in (None, LATEST):
            latest = next((run for run in reversed(runs) if run.may_be_latest()), None)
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

    @property
    def html_uri(self) -> str:
        return self.store.uri(f"{self.folder}/{HTML_REPORT}")

    def exists(self) -> bool:
        return self.store.read(f"{self.folder}/{_HEADER}") is not None

    def may_be_latest(self) -> bool:
        with contextlib.suppress(StoreError):
            return self.exists() and not self.header().is_late_retry
        return True

    def header(self) -> Header:
        header = self._load(_HEADER, Header)
        if header is None:
            raise NotFoundError(f"Run {self.id} stopped before it stored anything.")
        return header

    @property
    def started(self) -> datetime:
        """To the second, also of a run whose header is damaged."""
        return datetime.strptime(self.id[:15], "%Y%m%d-%H%M%S").replace(tzinfo=timezone.utc)

    def is_live(self) -> bool | None:
        """Whether it is still being worked on. None for another machine's run without a lease."""
        if self.has_ended():
            return False
        # What can be seen of its process is quicker than waiting for the lease to run out.
        with contextlib.suppress(DamagedRecord, NotFoundError):
            if (is_alive := self.header().owner.is_alive()) is not None:
                return is_alive
        return leases.is_held(self.store, f"{self.folder}/{_LEASE}")

    @contextlib.contextmanager
    def being_worked_on(self) -> Iterator[None]:
        try:
            with leases.holding(self.store, f"{self.folder}/{_LEASE}"):
                yield
        finally:
            # On a full disk this must not hide the error that ended the run.
            with contextlib.suppress(OSError):
                self.store.write(f"{self.folder}/{_ENDED}", b"")

    def is_finished(self) -> bool:
        """Every cell has its verdict, and the report is written."""
        return self.store.read(f"{self.folder}/{_REPORT}") is not None

    def has_ended(self) -> bool:
        """Its flow has returned, or raised. A run that was killed never ends."""
        return self.store.read(f"{self.folder}/{_ENDED}") is not None

    def has_later_night(self) -> bool:
        """One that was asked for the same, and has finished."""

        def subject(header: Header) -> object:
            request, sweep = header.request, header.sweep
            cells = {(it.name, it.model.source) for it in sweep.cells()}
            return (sweep.name, request.models, request.targets) if request.file else cells

        own = self.header()
        for run in RunFolder.all(self.store):
            with contextlib.suppress(StoreError, NotFoundError):
                later = run.header() if run.id > (own.first_run or self.id) else None
                if (
                    later
                    and not later.parent
                    and run.is_finished()
                    and subject(later) == subject(own)
                ):
                    return True
        return False

    def earlier(self, sweep: str) -> Iterator[tuple["RunFolder", Report]]:
        """The sweep's finished runs before this one, the latest first."""
        for run in reversed(RunFolder.all(self.store)):
            try:
                report = run.stored_report() if run.id < self.id else None
            except StoreError:
                continue  # One unreadable run must not fail every night after it.
            if report and report.sweep == sweep and not report.is_fix:
                yield run, report

    def baseline(self) -> bytes | None:
        """The file that it is compared with, as that was when the sweep started."""
        return self.store.read(f"{self.folder}/{_BASELINE}")

    def progress(self, cell_index: int) -> Progress:
        return self._load(f"cells/{cell_index}.json", Progress) or Progress()

    def save_best(self, cell: str, progress: Progress) -> None:
        """What a search for a cure has to show, should it be stopped."""
        self._save(f"best/{content_key(cell)}.json", progress)

    def best_so_far(self, cell: str) -> Progress | None:
        return self._load(f"best/{content_key(cell)}.json", Progress)

    def save_progress(self, cell_index: int, progress: Progress) -> None:
        fields = json.loads(progress.model_dump_json())
        content = json.dumps({**fields, _DIGEST: content_key(fields)})
        self.store.write(f"{self.folder}/cells/{cell_index}.json", content.encode())

    def stored_cells(self) -> list[int]:
        stems = (name.removesuffix(".json") for name in self.store.names(f"{self.folder}/cells"))
        return sorted(map(int, filter(str.isdecimal, stems)))

    def amend(self, sweep: Sweep, progress: Sequence[Progress]) -> None:
        """The cells first, so that a run that is cut short takes no old result for a new one."""
        for index, cell in enumerate(progress):
            self.save_progress(index, cell)
        self._save(_HEADER, self.header().model_copy(update={"sweep": sweep}))

    def join_flow_run(self, flow_run_id: str) -> None:
        self._save(_HEADER, self.header().model_copy(update={"flow_run_id": flow_run_id}))

    def save_log(self, title: str, text: str) -> str:
        """Stores a log, and returns where users find it."""
        name = re.sub(r"[^A-Za-z0-9_.-]+", "_", title).strip("_.")[-_LONGEST_LOG_NAME:]
        relative = f"{self.folder}/logs/{name}.{secrets.token_hex(2)}.log"
        self.store.write(relative, text.encode(errors="replace"))
        return self.store.uri(relative)

    def stored_report(self) -> Report | None:
        """As it was when the run finished."""
        return self._load(_REPORT, Report)

    def report(self) -> Report:
        """With paths for where the store is now. A run that was cut short has a report too."""
        header = self.header()
        stored = self.stored_report()
        return Report(
            run=self.id,
            parent=header.parent,
            first_run=header.first_run,
            is_fix=header.is_fix,
            flow_run_id=header.flow_run_id,
            sweep=header.sweep.name,
            started=header.started,
            finished=stored.finished if stored else None,
            changes=stored.changes if stored else (),
            unjudged=stored.unjudged if stored else (),
            html=self.html_uri if stored else None,
            fail_on=() if header.is_fix else header.sweep.fail_on,
            margins=header.sweep.margins,
            operator_tables=stored.operator_tables if stored else {},
            cells=tuple(
                report_cell(self.store, cell, self.progress(index))
                for index, cell in enumerate(header.sweep.cells())
            ),
        )

    def finish(self, report: Report, html: str) -> None:
        self.store.write(f"{self.folder}/{HTML_REPORT}", html.encode(errors="replace"))
        self._save(_REPORT, report)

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
            if _DIGEST in fields and fields.pop(_DIGEST) != content_key(fields):
                raise ValueError("its digest differs")
            return kind.model_validate(upgrade_progress(fields) if kind is Progress else fields)
        except (ValueError, KeyError, TypeError):
            raise DamagedRecord(
                f"{self.store.uri(relative)} is damaged. Delete it, or choose another run."
            ) from None
