"""For a backend without dynamic shapes, tries the other sizes, each with a program of its own."""

import math
from dataclasses import replace

from opgap.artifacts.report import SizeReport
from opgap.artifacts.results import Compared, Exported
from opgap.artifacts.searches import Diagnosis
from opgap.configs.dims import Size, size_text
from opgap.tasks.context import RUNTIME_SAYS, StageFailed
from opgap.tasks.stage import Work, run_stages


def add_other_sizes(work: Work, first: Compared) -> Compared:
    """The tables and culprits are those of the first size that has a gap."""
    exported = work.progress.export
    assert exported and exported.sizing  # noqa: PT018
    results = [first]
    failures: list[tuple[Size, StageFailed]] = []
    for size in exported.sizing.fixed[1:]:
        work.tell(f"lowering a program for {size_text(size)}")
        trial = replace(work, progress=work.progress.before("partition"), fixed_size=size)
        try:
            needs_culprits = work.wants_taps and all(it.verdict == "pass" for it in results)
            results.append(
                _compare_at(trial, needs_culprits, diagnoses=work.wants_taps and not failures)
            )
        except StageFailed as failure:
            if failure.is_environmental:
                raise
            failures.append((size, failure))
    sizes = [
        *(size for compared in results for size in compared.sizes),
        *(SizeReport(dims=size, verdict="error", problem=it.summary) for size, it in failures),
        *_left_out(exported),
    ]
    sizes.sort(key=lambda report: list(report.dims.values()))
    if failures:
        size, cause = failures[0]
        diagnosis = (cause.diagnosis or Diagnosis()).model_copy(update={"sizes": tuple(sizes)})
        message = f"The program for {size_text(size)} fails.{RUNTIME_SAYS}{cause.message}"
        raise StageFailed(message, cause.log, cause.blame, diagnosis)
    shown = min(results, key=lambda it: 0 if it.verdict == "gap" else 1 if it.captured_by else 2)
    worst = min(results, key=_rank_db)
    failing = tuple(size.dims for size in sizes if size.verdict == "gap")
    culprits = tuple(culprit.model_copy(update={"sizes": failing}) for culprit in shown.culprits)
    outputs = worst.outputs if worst.verdict == shown.verdict else shown.outputs
    update = {
        "sizes": tuple(sizes),
        "sqnr_db": worst.sqnr_db,
        "outputs": outputs,
        "culprits": culprits,
    }
    return shown.model_copy(update=update)


def _compare_at(trial: Work, needs_culprits: bool, diagnoses: bool) -> Compared:
    compared = run_stages(replace(trial, wants_taps=False), diagnoses=diagnoses).gap
    assert compared is not None
    floor_db = trial.worse_below_db
    is_worse = floor_db is not None and _rank_db(compared) < floor_db
    if needs_culprits and (compared.verdict == "gap" or is_worse):
        return run_stages(trial).gap or compared
    return compared


def _left_out(exported: Exported) -> list[SizeReport]:
    """The sizes of the user's own samples that no program takes."""
    assert exported.sizing is not None
    sizing, problem = exported.sizing, "no program was built for it. List it in 'sizes'"
    given = sizing.of_sample[: exported.given_samples]
    return [
        SizeReport(dims=size, verdict="not_run", problem=problem)
        for size in sizing.distinct
        if size in given and size not in sizing.fixed
    ]


def _rank_db(compared: Compared) -> float:
    return -math.inf if compared.sqnr_db is None else compared.sqnr_db
