"""Which pass the evidence confirms, if any."""

from collections.abc import Callable, Sequence

from opgap.artifacts.store.searches import FaultyPass, PassRun


def faulty_pass(runs: Sequence[PassRun], works_without: Callable[[str], bool]) -> FaultyPass | None:
    """Leaving out a pass that PyTorch has cleared would only avoid another's fault."""
    if wrong := next((it for it in runs if it.problem), None):
        evidence = f"Run in PyTorch, the graph is wrong after {wrong.name}: {wrong.problem}."
        return FaultyPass(name=wrong.name, evidence=evidence, handles=wrong.handles)
    # If others ran after it, the backend had caught its error.
    raised = (
        next((it.name for it in runs if it.has_raised), None)
        if runs and runs[-1].has_raised
        else None
    )
    # An earlier pass may only have prepared the graph for the one that gets it wrong.
    suspects = dict.fromkeys(it.name for it in reversed(runs) if not it.is_cleared)
    if name := next(filter(works_without, suspects), None):
        return FaultyPass(name=name, evidence=f"Without the backend's {name}, it is right.")
    return FaultyPass(name=raised, evidence=f"It is {raised} that raises.") if raised else None
