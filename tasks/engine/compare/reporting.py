"""What a cell's report says of its outputs, checks, calls, tokens, sizes and metrics."""

import itertools
from collections.abc import Collection, Iterator, Sequence
from statistics import fmean, mode

from opgap.artifacts.facts import Sizing
from opgap.artifacts.records import Replay, TensorCapture
from opgap.artifacts.report.calls import CallReport, FreeRun, Generation, Position
from opgap.artifacts.report.core_wording import why_unsettled
from opgap.artifacts.report.cures import Unseen
from opgap.artifacts.report.metrics import MetricReport
from opgap.artifacts.report.schema import CheckReport, OutputGap, SizeReport
from opgap.configs.dims import Size, size_text
from opgap.tasks.engine.compare.checks import Check, run_checks
from opgap.tasks.engine.compare.metrics.score import FEWEST_SAMPLES
from opgap.tasks.engine.compare.parts import Output
from opgap.tasks.engine.compare.tokens import mean_of
from opgap.tasks.engine.compare.verdict import ROUNDING_DB, Judgement
from opgap.tasks.graphs.gaps import EXACT_DB, worst

_GROWTH_DB = 3.0
_FALLING_SHARE = 0.75


def output_reports(verdict: Judgement) -> Iterator[OutputGap]:
    # With the limit as it was set, which a failing metric raises for blame alone.
    checks = [*run_checks(verdict, verdict.criteria.limit_db)]
    for method, interface in verdict.facts.interfaces.items():
        for output in ((method, index) for index in range(interface.outputs)):
            if output not in verdict.by_output:
                continue
            gap = worst(verdict.by_output[output].values())
            own, agreement = [it for it in checks if it.output == output], verdict.agreements
            yield OutputGap(
                name=_name_of(verdict, output),
                sqnr_db=gap.sqnr_db,
                max_abs_error=gap.max_abs_error,
                problem=next(filter(None, (it.problem for it in own)), None),
                agreement=agreement[output].share if output in agreement else None,
                checks=tuple(map(_check_report, own)),
            )


def _check_report(check: Check) -> CheckReport:
    return CheckReport(
        kind=check.kind,
        name=check.name,
        calls=len(check.problems),
        problem=check.problem,
        sqnr_db=worst(check.part.gaps.values()).sqnr_db if check.part else None,
    )


def _name_of(verdict: Judgement, output: Output) -> str:
    return verdict.facts.output_names[verdict.facts.outputs_of(output[0])][output[1]]


def why_unjudged(verdict: Judgement, replay: Replay, capture: TensorCapture | None) -> str | None:
    """What keeps a cell from passing, though no check objects."""
    facts = verdict.facts
    if replay.left_out:
        what = "Later calls" if replay.cut_short else "Some sizes"
        return f"{what} were not run. {replay.left_out}"
    if found := next(verdict.unjudged(), None):
        (sample, call), output = found
        return f"Nothing judged '{_name_of(verdict, output)}' in call {call} of sample {sample}."
    if run := next((it for it in replay.free_runs if it.problem), None):
        return (
            f"Each call is right on the float model's inputs, but on the device's own outputs the"
            f" loop failed, on sample {run.sample}: {run.problem}"
        )
    if unsettled := why_unsettled(replay.on_arm):
        return unsettled
    # In float32, the operators' own tensors show whatever the outputs hide of varied inputs.
    is_seen_inside = verdict.criteria.precision.is_full and capture and capture.is_faithful
    is_seen_inside = is_seen_inside and not facts.inputs.added_samples
    return facts.why_unjudged or (None if is_seen_inside else facts.constant_outputs)


def metric_reports(verdict: Judgement) -> Iterator[MetricReport]:
    for score in verdict.scores:
        own = (it for it in verdict.checks if it.kind == "metric" and it.name == score.name)
        outputs, why = tuple(_name_of(verdict, it.output) for it in own), None
        if verdict.metrics_may_judge and score.metric.has_limit:
            why = "on these samples, a program that ignores its input could hold it too"
            if not verdict.has_enough_samples:
                why = f"that takes at least {FEWEST_SAMPLES} different samples"
            elif lost := next(iter(verdict.lost_classes.values()), None):
                why = f"it overlooks that {lost}"
        judged = {"judges": outputs, "why_not": None if outputs else why}
        yield score.report().model_copy(update=judged)


def generation_report(verdict: Judgement, free_runs: Sequence[FreeRun]) -> Generation | None:
    prompts, mean = verdict.facts.prompts, verdict.tokens
    if prompts is None or mean is None:
        return None
    tokens = ([call.token for call in calls if call.token] for calls in verdict.calls.values())
    by_position = (mean_of(filter(None, column)) for column in itertools.zip_longest(*tokens))
    diverging = (run.first_item for run in free_runs if run.first_item is not None)
    return Generation(
        top1_agreement=mean.agreement,
        kl=mean.kl,
        first_divergence=min(diverging, default=None),
        prompts=tuple(prompts.labels[run.sample] for run in free_runs),
        reference_text=tuple(run.reference_result for run in free_runs),
        device_text=tuple(run.device_result for run in free_runs),
        by_position=tuple(Position(top1_agreement=it.agreement, kl=it.kl) for it in by_position),
        **verdict.criteria.tokens._asdict(),
    )


def unseen_report(verdict: Judgement, samples: Collection[int]) -> Unseen | None:
    calls = [call for at, own in verdict.calls.items() if at in samples for call in own]
    if not calls:
        return None
    tokens = mean_of(known) if (known := [it.token for it in calls if it.token]) else None
    scores = (score.on(samples) for score in verdict.scores)
    return Unseen(
        metrics=tuple(it.report() for it in scores if it.count),
        kl=tokens and tokens.kl,
        top1_agreement=tokens and tokens.agreement,
    )


def call_reports(verdict: Judgement) -> Iterator[CallReport]:
    for sample, made in verdict.calls.items():
        for turn, method in enumerate(verdict.facts.calls_of(sample)):
            report = CallReport(sample=sample, call=turn, method=method, verdict="not_run")
            if turn < len(made):
                level = made[turn].worst.sqnr_db if made[turn].outputs else None
                outcome = "gap" if (sample, turn) in verdict.problems else "pass"
                report = report.model_copy(update={"verdict": outcome, "sqnr_db": level})
            yield report


def error_grows(verdict: Judgement) -> bool | None:
    """On the worst sample, for the method with the most calls. None with too few to tell."""
    calls = verdict.calls[(verdict.failing_samples or verdict.worst_first)[0]]
    method = mode([call.method for call in calls if call.outputs] or [""])
    levels = [max(it.worst.rank_db, -EXACT_DB) for it in calls if it.method == method]
    if len(levels) < 3 or not verdict.facts.state:
        return None
    falls = [later < earlier for earlier, later in itertools.combinations(levels, 2)]
    has_fallen = levels[-1] <= min(levels[0] - _GROWTH_DB, ROUNDING_DB)
    return has_fallen and fmean(falls) >= _FALLING_SHARE


def size_report(
    verdict: Judgement,
    sizing: Sizing,
    size: Size,
    left_out: str | None = None,
    unsettled: str | None = None,
) -> SizeReport:
    samples = [sample for sample in sizing.samples_at(size) if sample in verdict.gaps]
    if not samples:
        return SizeReport(dims=size, verdict="not_run", problem=left_out)
    failing = next((it for it in verdict.failing_samples if it in samples), None)
    problem = None
    if failing is None and unsettled:
        return SizeReport(dims=size, verdict="not_run", samples=tuple(samples), problem=unsettled)
    if failing is not None:
        problem = verdict.problems[failing, verdict.first_failing_calls(failing)[0]]
    return SizeReport(
        dims=size,
        verdict="gap" if problem else "pass",
        sqnr_db=worst(verdict.gaps[sample] for sample in samples).sqnr_db,
        samples=tuple(samples),
        problem=problem,
    )


def stale_state(verdict: Judgement, sizing: Sizing) -> str | None:
    (first, again), failing = sizing.revisit or (-1, -1), verdict.failing_samples
    if first not in verdict.gaps or again not in failing or first in failing:
        return None
    large, small = (size_text(sizing.of_sample[sample]) for sample in (first, first + 1))
    return (
        f"{large} is right at first, and wrong after a call at {small}. The loaded method"
        " keeps stale state from one size to the next."
    )
