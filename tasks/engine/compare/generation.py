"""What a cell's report says of the tokens."""

import itertools
from collections.abc import Sequence

from opgap.artifacts.report.calls import FreeRun, Generation, Position
from opgap.tasks.engine.compare.tokens import mean_of
from opgap.tasks.engine.compare.verdict import Judgement


def describe_generation(verdict: Judgement, free_runs: Sequence[FreeRun]) -> Generation | None:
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
