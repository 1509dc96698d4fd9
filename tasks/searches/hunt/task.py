"""The tasks of a hunt."""

from typing import TYPE_CHECKING

from opgap.artifacts.hunts.findings import CPU_KERNELS
from opgap.artifacts.hunts.folder import GRAPH
from opgap.tasks.searches.hunt.crashes import is_raised_in
from opgap.tasks.searches.hunt.plan import Catch, Checked, Lead, Round
from opgap.tasks.searches.pieces.script import WRONG
from opgap.tasks.searches.repro.bug_report import BugReport
from opgap.tasks.stages.pool import InWorker
from opgap.tasks.stages.versions import library_versions, vendor_versions
from opgap.tasks.stages.work import Outcome, Work

if TYPE_CHECKING:
    from opgap.tasks.searches.hunt import job
else:
    job = InWorker("opgap.tasks.searches.hunt.job")


def collect_samples(work: Work, file: str) -> Outcome[None]:
    """Notes the calls with which torch tests its operators."""
    return Outcome(work.run("samples", job.collect_samples, file))


def check_again(work: Work, findings: list[str]) -> Outcome[Checked]:
    """Tries the graphs of earlier findings."""
    return Outcome(work.run("known faults", job.check_again, findings))


def hunt(work: Work, plan: Round) -> Outcome[Catch]:
    """Lowers and runs new graphs for a while, and reduces those that fail."""
    return Outcome(work.run("round", job.hunt, plan))


def confirm(work: Work, lead: Lead) -> Outcome[dict[str, bytes] | None]:
    """Writes a fault as a script, and runs that without opgap."""
    script, cause, target = (
        work.run("repro", job.write_and_run, lead),
        lead.cause,
        work.cell.backend,
    )
    ran = script.ran
    if not (is_raised_in(ran, cause.signature) if cause.signature else WRONG in ran.output):
        work.context.run.save_log(f"unconfirmed {cause.title}", ran.output)
        return Outcome(None)
    notes = [f"It does not fail without: {', '.join(cause.conditions)}."] * bool(cause.conditions)
    notes += ["It fails on the CPU kernels, with no delegate."] * (cause.backend == CPU_KERNELS)
    report = BugReport(
        names=" + ".join(cause.ops),
        target=target,
        limit_db=None if cause.signature else script.limit_db,
        origin=" ".join(
            filter(None, ["Its weights and inputs are random.", *notes, lead.evidence])
        ),
        operators=script.operators,
        ran=ran,
        versions={
            **library_versions(work.toolchain),
            **vendor_versions(target, work.toolchain),
            "Python": work.toolchain.python_version,
        },
    )
    return Outcome({**script.files, GRAPH: lead.graph, "report.md": str(report).encode()})
