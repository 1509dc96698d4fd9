"""The work behind a second opinion on a program that passes on x86."""

import itertools

from opgap.artifacts.files import DEVICE
from opgap.artifacts.report.cores import OnArm
from opgap.artifacts.report.wording import operators_text
from opgap.artifacts.store.results import Ran
from opgap.tasks.engine.compare.half.estimate import estimate
from opgap.tasks.engine.compare.half.evaluation import harm_text, nodes_in_half
from opgap.tasks.engine.compare.judging import judge_together
from opgap.tasks.engine.compare.verdict import Judgement
from opgap.tasks.graphs.tags import HANDLE, get_tag
from opgap.tasks.stages.loading import methods_to_lower, model_of, reference_of, verdict_of
from opgap.tasks.stages.stored_cell import StoredCell

# An emulated core takes about 13 s for a billion products in fp16.
_PRODUCTS_TO_EMULATE, _MOST_PRODUCTS, _MOST_SAMPLES = 2e9, 1e10, 64


def foresee(stored: StoredCell, ran: Ran) -> tuple[OnArm, list[int]] | None:
    """With the worst samples, as far as they are quick to emulate. None if it has a gap anyway."""
    if not (on_x86 := verdict_of(stored, ran)).passes:
        return None
    given = _handles_in_half(stored), model_of(stored), ran, stored.store.path(ran, DEVICE)
    verdict, worst, products = estimate(reference_of(stored), *given, stored.criteria)
    found = _described(verdict, on_x86_db=on_x86.overall.sqnr_db)
    if worst and not verdict.passes:
        rows = [it for it in stored.operators() if it.debug_handle == get_tag(worst.node, HANDLE)]
        cause = f"{operators_text(rows)} {harm_text(worst.terms)}"
        found = found.model_copy(update={"cause": cause})
    order = [*dict.fromkeys([*verdict.failing_samples, *verdict.worst_first])][:_MOST_SAMPLES]
    totals = [*itertools.accumulate(products[it] for it in order)]
    quick = sum(total <= _PRODUCTS_TO_EMULATE for total in totals)
    least = int(totals[0] <= _MOST_PRODUCTS or not verdict.passes)
    is_in_doubt = verdict.is_joint and not verdict.passes
    return found, sorted(verdict.calls if is_in_doubt else order[: max(quick, least)])


def judge_core(stored: StoredCell, on_x86: Ran, ran: Ran, foreseen: OnArm) -> tuple[OnArm, bool]:
    """Also whether the other samples have to run too. So far, x86 stands in for those."""
    runs = [(it, stored.store.path(it, DEVICE)) for it in (on_x86, ran)]
    verdict = judge_together(model_of(stored), runs, stored.criteria)
    own, count = verdict_of(stored, ran), len(ran.samples or ())
    found = _described(verdict if verdict.is_joint else own, foreseen.on_x86_db)
    update = {"by": "emulator", "samples": count, "sqnr_db": own.overall.sqnr_db}
    is_open = verdict.is_joint and not verdict.passes and count < len(verdict.calls)
    return found.model_copy(update=update), is_open


def _described(verdict: Judgement, on_x86_db: float | None) -> OnArm:
    return OnArm(
        by="estimate",
        passes=verdict.passes,
        sqnr_db=verdict.overall.sqnr_db,
        figure=(verdict.figure_name, verdict.figure) if verdict.figure_name else None,
        samples=len(verdict.calls),
        on_x86_db=on_x86_db,
    )


def _handles_in_half(stored: StoredCell) -> set[int]:
    if stored.partitioned.no_plan:
        # Nothing says which operators the program delegates, or keeps in float32.
        is_half = stored.cell.target.numerics.dtype == "float16"
        rows = (it for it in stored.operators() if it.is_compute and "attention" not in it.op)
        return {it.debug_handle for it in rows if is_half and it.dtype in ("float32", "float16")}
    placements, programs = stored.placements(), methods_to_lower(stored).values()
    return {get_tag(node, HANDLE) for it in programs for node in nodes_in_half(it, placements)}
