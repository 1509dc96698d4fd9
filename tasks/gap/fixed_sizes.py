"""For a backend without dynamic shapes, tries the other sizes, each with a program of its own."""

import math
from dataclasses import replace

from opgap.artifacts.report import SizeReport
from opgap.artifacts.results import Compared, Diagnosis
from opgap.configs.dims import size_text
from opgap.tasks.context import StageFailed
from opgap.tasks.stage import Work, run_stages


def add_other_sizes(work: Work, first: Compared) -> Compared:
    """The tables and culprits are those of the first size that has a gap."""
    exported = work.progress.export
    assert exported and exported.sizing  # noqa: PT018
    shown, sizes, failures = first, [*first.sizes], []
    for size in exported.sizing.fixed[1:]:
        work.context.logger.info("Lowering a program for %s", size_text(size))
        trial = replace(work, progress=work.progress.before("partition"), fixed_size=size)
        try:
            compared = run_stages(replace(trial, wants_taps=False)).gap
            if (
                compared
                and compared.verdict == "gap"
                and shown.verdict == "pass"
                and work.wants_taps
            ):
                shown = run_stages(trial).gap or shown
            sizes += compared.sizes if compared else ()
        except StageFailed as failure:
            if failure.is_environmental:
                raise
            sizes.append(SizeReport(dims=size, verdict="error", problem=failure.summary))
            failures.append((size, failure))
    sizes.sort(key=lambda report: list(report.dims.values()))
    if failures:
        size, cause = failures[0]
        message = f"The program for {size_text(size)} fails.\n{cause.message}"
        raise StageFailed(message, cause.log, cause.blame, Diagnosis(sizes=tuple(sizes)))
    worst = min(sizes, key=lambda report: -math.inf if report.sqnr_db is None else report.sqnr_db)
    verdict = "gap" if any(report.verdict == "gap" for report in sizes) else "pass"
    update = {"sizes": tuple(sizes), "sqnr_db": worst.sqnr_db, "verdict": verdict}
    return shown.model_copy(update=update)
