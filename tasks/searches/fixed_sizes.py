"""For a backend without dynamic shapes, tries the other sizes, each with a program of its own."""

from collections.abc import Iterator
from dataclasses import replace

from opgap.artifacts.report.calls import CallReport
from opgap.artifacts.report.schema import SizeReport
from opgap.artifacts.runs.progress import Progress
from opgap.artifacts.store.results import Compared, Exported
from opgap.artifacts.store.searches import Diagnosis
from opgap.configs.dims import Size, size_text
from opgap.tasks.searches.locate.diagnosis import diagnose
from opgap.tasks.searches.locate.taps import TAPS, needs_explaining
from opgap.tasks.stages.driver import Task, run_trial
from opgap.tasks.stages.failure import RUNTIME_SAYS, StageFailed
from opgap.tasks.stages.work import Work

_NO_DRIVE = "The drive was not run. Its calls vary in size, and each program here takes only one."


def has_other_sizes(work: Work) -> bool:
    return bool(work.progress.gap and work.stored.partitioned.fixed_size and not work.fixed_size)


def try_other_sizes(work: Work) -> Progress:
    """The tables and culprits are those of the first size that has a gap."""
    exported, results = work.stored.exported, [work.stored.compared]
    assert exported.sizing is not None
    failures: list[tuple[Size, StageFailed]] = []
    for size in exported.sizing.fixed[1:]:
        work.tell(f"lowering a program for {size_text(size)}")
        start = replace(work, progress=work.progress.before("partition"), fixed_size=size)
        trial = run_trial(replace(start, wants_taps=False))
        needs_culprits = work.wants_taps and all(it.verdict == "pass" for it in results)
        if needs_culprits and not trial.failure and needs_explaining(trial):
            trial = run_trial(start, TAPS)
        if trial.failure:
            is_first = work.wants_taps and not failures
            failures.append((size, diagnose(trial) if is_first else trial.failure))
        else:
            results.append(trial.stored.compared)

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
    worst = min(results, key=lambda it: it.rank_db)
    failing = tuple(size.dims for size in sizes if size.verdict == "gap")
    culprits = tuple(culprit.model_copy(update={"sizes": failing}) for culprit in shown.culprits)
    outputs = worst.outputs if worst.verdict == shown.verdict else shown.outputs
    unmade = [
        CallReport(sample=sample, call=call, method=method, verdict="not_run")
        for sample in exported.sizing.mixed
        if sample < exported.given_samples
        for call, method in enumerate(exported.calls_of(sample))
    ]
    scored = max(results, key=_weight_of_metrics)
    update = {
        "metrics": scored.metrics,
        "flips": scored.flips,
        "unseen": scored.unseen,
        "sizes": tuple(sizes),
        "sqnr_db": worst.sqnr_db,
        "outputs": outputs,
        "culprits": culprits,
        "calls": (
            *unmade,
            *sorted((it for each in results for it in each.calls), key=lambda it: it.sample),
        ),
        "why_unjudged": _NO_DRIVE if unmade else shown.why_unjudged,
        "warnings": (*_partly_scored(exported, scored), *shown.warnings),
    }
    return work.progress.model_copy(update={"gap": shown.model_copy(update=update)})


def _weight_of_metrics(compared: Compared) -> tuple[bool, int]:
    return max(((not it.holds, it.samples) for it in compared.metrics), default=(False, 0))


def _partly_scored(exported: Exported, scored: Compared) -> Iterator[str]:
    own = sum(sample < exported.own_samples for sample in scored.by_sample)
    if scored.metrics and own < exported.own_samples:
        yield (
            f"The metrics are of the {own} of {exported.own_samples} samples that the program of"
            " one size takes. To measure them on all, leave out 'dims'."
        )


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


SIZES = Task("sizes", try_other_sizes, has_other_sizes)
