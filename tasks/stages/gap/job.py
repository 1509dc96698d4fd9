"""The gap stage's work."""

from collections.abc import Sequence

import torch

from opgap.artifacts.files import DEVICE
from opgap.artifacts.keys import content_key
from opgap.artifacts.report.schema import SizeReport
from opgap.artifacts.store.local import Stored
from opgap.artifacts.store.results import Captured, Compared, Executed, Ran
from opgap.configs.dims import Size
from opgap.tasks.engine.blame import explaining
from opgap.tasks.engine.compare.reporting import metric_reports, size_report
from opgap.tasks.graphs.program import Methods
from opgap.tasks.stages.loading import (
    methods_to_lower,
    model_of,
    reference_of,
    rescaled_outputs,
    verdict_of,
)
from opgap.tasks.stages.stored_cell import StoredCell


def compare(
    stored: StoredCell,
    entry: str,
    capture: Captured | None,
    hiding_handles: Sequence[int],
    threads: int,
) -> Compared:
    """It always judges the outputs. With the same outcome, it reuses the explanation."""
    torch.set_num_threads(threads)
    store, partitioned, executed = stored.store, stored.partitioned, stored.executed
    tensors, verdict = capture or executed.shipped, verdict_of(stored, executed.shipped)
    # The user's metrics are code, so only their results tell whether they are as they were.
    scores = [*metric_reports(verdict)], verdict.flips, verdict.failing_samples
    entry = f"gaps/{content_key(entry, repr(scores))}"
    if known := store.find(entry, Compared):
        return known

    def programs() -> tuple[Methods, Methods]:
        reference = reference_of(stored)
        is_same = partitioned.program.entry == stored.handled.entry
        return reference, reference if is_same else methods_to_lower(stored)

    shipped = stored.lowered.shipped
    case = explaining.Case(
        name=stored.cell.model.name,
        target=stored.cell.target,
        verdict=verdict,
        model=model_of(stored),
        operators=stored.operators(),
        placements=stored.placements(),
        programs=programs,
        replay=executed.shipped,
        outputs=store.path(executed.shipped, DEVICE),
        capture=capture,
        tensors=store.path(tensors, DEVICE),
        why_no_capture=partitioned.no_plan or _why_untapped(executed),
        hiding_handles=hiding_handles,
        fixed_size=partitioned.fixed_size,
        is_rewritten=partitioned.is_rewritten,
        shares_state=not shipped or shipped.shares_state,
        unseen=stored.progress.cure.unseen_samples if stored.progress.cure else (),
        rescaled=rescaled_outputs(stored),
        processes=stored.processes,
    )
    with store.draft() as draft:
        found = explaining.compare(case, draft)
        return stored.commit(draft, Compared, entry, found, tensors=Stored(entry=tensors.entry))


def outputs_pass(stored: StoredCell, ran: Ran) -> bool:
    return verdict_of(stored, ran).passes


def judge_size(stored: StoredCell, ran: Ran, size: Size) -> SizeReport:
    assert stored.exported.sizing is not None
    return size_report(verdict_of(stored, ran), stored.exported.sizing, size)


def _why_untapped(executed: Executed) -> str:
    if executed.is_spared:
        return "only failing cells were tapped. To measure this one, run it with --taps all"
    return f"the tapped program failed: {executed.tap_failure or executed.dump_failure}"
