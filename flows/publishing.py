"""Shows a run in the Prefect UI, as artifacts."""

import contextlib
import re
from uuid import UUID

import httpx
from prefect.artifacts import (
    create_link_artifact,
    create_markdown_artifact,
    create_progress_artifact,
    update_progress_artifact,
)

from opgap.artifacts.formats import StoreError
from opgap.artifacts.keys import content_key
from opgap.artifacts.pages import markdown
from opgap.artifacts.report import wording
from opgap.artifacts.report.schema import Report, Stage
from opgap.artifacts.runs.folder import RunFolder
from opgap.artifacts.runs.progress import Progress
from opgap.artifacts.runs.reading import StoredRun
from opgap.configs.errors import NotFoundError
from opgap.configs.sweep import Cell, Sweep
from opgap.flows.scheduling.observer import Observer
from opgap.flows.servers.report_server import report_link

_LONGEST_SLUG = 100


class ProgressArtifact(Observer):
    def run_started(self, run: RunFolder, sweep: Sweep) -> None:
        super().run_started(run, sweep)
        self._shown = self.percent
        created = create_progress_artifact(self._shown, description="Stages done", _sync=True)  # type: ignore[call-arg]
        assert isinstance(created, UUID)
        self._id = created

    def stage_ended(
        self, subject: str, cells: tuple[Cell, ...], stage: Stage, progress: Progress
    ) -> None:
        super().stage_ended(subject, cells, stage, progress)
        if self.percent != self._shown:
            self._shown = self.percent
            # The stages need no server, so an outage must not stop them.
            with contextlib.suppress(httpx.HTTPError):
                update_progress_artifact(self._id, self._shown)


def publish(run: StoredRun, report: Report) -> None:
    """Each artifact has a key, under which Prefect lists its versions from run to run."""
    link = report_link(report)
    for cell in report.cells:
        rows = []
        with contextlib.suppress(NotFoundError, StoreError):
            rows = run.gap_rows(cell.name)
        create_markdown_artifact(
            markdown.render_cell(report, cell, rows, f"{link}#cell-{run.index_of(cell.name)}"),
            key=artifact_key(report.sweep, cell.model, cell.target),
            description=markdown.text(f"{cell.name}: {wording.verdict_text(cell)}"),
        )
    create_link_artifact(
        link,
        link_text="Open the full report",
        key=artifact_key(report.sweep, "report"),
        description=markdown.text(f"Served while 'opgap ui' runs. The file is {report.html}"),
    )
    create_markdown_artifact(
        markdown.render_run(report, link),
        key=artifact_key(report.sweep, "matrix"),
        description=markdown.text(f"Models × targets: {wording.count_text(report)}"),
    )


def artifact_key(*names: str) -> str:
    """Prefect allows only a-z, 0-9 and dashes. The digest keeps the other characters apart."""
    slug = re.sub(r"[^a-z0-9]+", "-", " ".join(names).lower()).strip("-")
    return f"{slug[:_LONGEST_SLUG]}-{content_key(names)[:4]}".lstrip("-")
