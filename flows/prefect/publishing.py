"""Shows a run in the Prefect UI, as artifacts."""

import contextlib
import re
from uuid import UUID

from prefect.artifacts import (
    create_link_artifact,
    create_markdown_artifact,
)
from prefect.client.orchestration import get_client
from prefect.client.schemas.filters import (
    ArtifactFilter,
    ArtifactFilterType,
    FlowRunFilter,
    FlowRunFilterId,
)

from opgap.artifacts.formats import StoreError
from opgap.artifacts.history.nights import read_history
from opgap.artifacts.hunts import wording as hunts
from opgap.artifacts.hunts.folder import Hunt
from opgap.artifacts.keys import content_key
from opgap.artifacts.pages import markdown
from opgap.artifacts.report import wording
from opgap.artifacts.report.schema import Report
from opgap.artifacts.runs.reading import StoredRun
from opgap.configs.errors import NotFoundError
from opgap.flows.prefect.report_server import history_link, report_link

_LONGEST_SLUG = 100


def withdraw_progress(flow_run_id: UUID) -> None:
    """That of an earlier attempt. Its results stay."""
    own = FlowRunFilter(id=FlowRunFilterId(any_=[flow_run_id]))
    bars = ArtifactFilter(type=ArtifactFilterType(any_=["progress"]))
    with get_client(sync_client=True) as client:
        for artifact in client.read_artifacts(flow_run_filter=own, artifact_filter=bars):
            client.delete_artifact(artifact.id)


def publish(run: StoredRun, report: Report) -> None:
    """Each artifact has a key, under which Prefect lists its versions from night to night."""
    history = None if report.is_fix else read_history(run.folder.store).of_sweep(report.sweep)
    # A fix is no version of the night, and nor is a retry.
    kind = ["fix"] * report.is_fix + ["retry"] * bool(history and history.is_retry(report.run))
    link, sweep, said = report_link(report), [report.sweep, *kind], "Retry: " * ("retry" in kind)
    links = markdown.links(report, link, history_link(report))
    for cell in report.cells:
        rows = []
        with contextlib.suppress(NotFoundError, StoreError):
            rows = run.gap_rows(cell.name)
        own = markdown.links(report, f"{link}#cell-{run.index_of(cell.name)}", history_link(report))
        nights = history.cell_of(report.night, cell.name) if history else None
        create_markdown_artifact(
            markdown.render_cell(report, cell, rows, nights) + own,
            key=artifact_key(*sweep, cell.model, cell.target),
            description=markdown.text(f"{said}{cell.name}: {wording.verdict_text(cell)}"),
        )
    create_link_artifact(
        link,
        link_text="Open the full report",
        key=artifact_key(*sweep, "report"),
        description=markdown.text(f"{said}Served while 'opgap ui' runs. The file is {report.html}"),
    )
    create_link_artifact(
        history_link(report),
        link_text="Open the history",
        key=artifact_key(*sweep, "history"),
        description="Every cell over the last nights",
    )
    create_markdown_artifact(
        markdown.render_run(report) + links,
        key=artifact_key(*sweep, "matrix"),
        description=markdown.text(f"{said}Models × targets: {wording.count_text(report)}"),
    )


def publish_hunt(name: str, hunt: Hunt) -> None:
    for title, blocks, description in (
        ("findings", hunts.sections(hunt), hunts.count_text(hunt)),
        ("support", hunts.support_sections(hunt.targets), "What is delegated, right and wrong"),
    ):
        key = artifact_key(name, "hunt", title)
        create_markdown_artifact(markdown.render(blocks), key=key, description=description)


def artifact_key(*names: str) -> str:
    """Prefect allows only a-z, 0-9 and dashes. The digest keeps the other characters apart."""
    slug = re.sub(r"[^a-z0-9]+", "-", " ".join(names).lower()).strip("-")
    return f"{slug[:_LONGEST_SLUG]}-{content_key(names)[:4]}".lstrip("-")
