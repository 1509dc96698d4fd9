"""From a failing graph to its cause: whose it is, what it needs, and which pass makes it."""

from collections.abc import Sequence
from dataclasses import replace

from opgap.artifacts.hunts.findings import ANY_OPERATOR, CPU_KERNELS, STATE, TRANSPOSED, Cause
from opgap.artifacts.store.searches import FaultyPass
from opgap.tasks.searches.hunt.catalog import parts_of, plain_name
from opgap.tasks.searches.hunt.graphs import WRITE, Graph
from opgap.tasks.searches.hunt.plan import Lead
from opgap.tasks.searches.hunt.reducing import Reduction
from opgap.tasks.searches.hunt.trials import Trial, Trials
from opgap.tasks.searches.passes.naming import faulty_pass


def owner_of(trials: Trials, reduction: Reduction) -> str:
    if not trials.target.delegates:
        return trials.target.backend
    is_shared = trials.without_backend(reduction.graph).fails_like(reduction.failure)
    return CPU_KERNELS if is_shared else trials.target.backend


def is_refused(trials: Trials, reduction: Reduction) -> bool:
    """ExecuTorch says that it lacks the operator or the dtype, also without the backend."""
    crash = reduction.failure.crash
    if crash and crash.is_refusal and trials.target.delegates:
        crash = trials.without_backend(reduction.graph).crash
    return bool(crash and crash.is_refusal)


def cause_of(reduction: Reduction, owner: str, at: str = "") -> Cause:
    crash, graph = reduction.failure.crash, reduction.graph
    return Cause(
        backend=owner,
        kind="crash" if crash else "wrong",
        ops=tuple(it.name.strip("_") for it in graph.steps.values() if it.op != WRITE),
        at=at,
        conditions=tuple(sorted(reduction.conditions | ({STATE} if graph.has_state else set()))),
        signature=crash.signature if crash else "",
        said=crash.said if crash else "",
    )


def explained(trials: Trials, reduction: Reduction, known: Sequence[Cause]) -> Cause | Lead:
    """It stops as soon as the cause is one of those that are known."""
    reduction.to_core_operators()
    reduction.to_plainest_form()
    # Only now: the CPU kernels may have failed for a reason that the plain form lacks.
    owner = owner_of(trials, reduction)
    # Kernels that ignore a layout all make the one mistake.
    layouts = {
        TRANSPOSED,
        *["channels_last"] * (owner == CPU_KERNELS or not reduction.failure.crash),
    }
    telling = reduction.telling_steps() if layouts.isdisjoint(reduction.conditions) else []
    at = family_of(reduction.graph, telling[-1]) if telling else ANY_OPERATOR
    cause = cause_of(reduction, owner, at)
    if any(map(cause.is_same_as, known)):
        return cause
    found = (
        None if owner == CPU_KERNELS else _pass_behind(trials, reduction.graph, reduction.failure)
    )
    cause = cause.model_copy(update={"pass_name": found and found.name})
    if any(map(cause.is_same_as, known)):
        return cause
    return Lead(cause, reduction.graph.encode(), found.evidence if found else "")


def family_of(graph: Graph, name: str) -> str:
    """One name for the operators that a backend gets as the same one."""
    parts = parts_of([replace(alone := graph.only([name]), steps={"step": alone.steps[name]})])
    return "+".join(sorted({*map(plain_name, parts)} - {"empty"})) or graph.steps[name].name


def _pass_behind(trials: Trials, graph: Graph, failure: Trial) -> FaultyPass | None:
    def works_without(name: str) -> bool:
        trial = trials.run(graph, without_pass=name)
        # On the CPU it would be right whatever the backend's fault is.
        return trial.kind == "right" and trial.left_on_cpu <= failure.left_on_cpu

    return faulty_pass(trials.run(graph, watches_passes=True).passes, works_without)
