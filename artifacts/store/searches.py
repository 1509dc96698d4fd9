"""What the searches by lowering store and hand back."""

from opgap.artifacts.formats import Record
from opgap.artifacts.report.schema import Culprit, SizeReport, Trial
from opgap.artifacts.store.local import Stored
from opgap.artifacts.store.results import Exported, Handled


class CutOut(Stored):
    """A piece of a model, stored as if it had been through the first two stages."""

    export: Exported
    handles: Handled


class Searched(Stored):
    culprits: tuple[Culprit, ...]
    trials: tuple[Trial, ...]
    is_complete: bool
    blames_everything: bool = False


class ScriptRun(Record):
    """How a repro script ended."""

    status: int
    output: str
    needs: str


class Diagnosis(Record):
    """What was found out about a stage's failure."""

    sizes: tuple[SizeReport, ...] = ()
    search: Searched | None = None
    breakdown: str | None = None
    """Why there is no search, if one was started."""
    without_kernel: tuple[Culprit, ...] = ()
    known: tuple[Culprit, ...] = ()
    """The causes of a kind of failure that takes no search."""

    @property
    def culprits(self) -> tuple[Culprit, ...]:
        failing = tuple(size.dims for size in self.sizes if size.verdict == "error")
        found = self.search.culprits if self.search else self.known
        named = {handle for culprit in found for handle in culprit.handles}
        found += tuple(it for it in self.without_kernel if named.isdisjoint(it.handles))
        return tuple(culprit.model_copy(update={"sizes": failing}) for culprit in found)


class PassRun(Record):
    """One of a backend's own passes, which has changed the graph or raised."""

    name: str
    has_raised: bool = False
    problem: str | None = None
    """With the graph's results in PyTorch, against those from before it."""
    is_cleared: bool = False
    """PyTorch could judge all that it did."""
    handles: tuple[int, ...] = ()


class FaultyPass(Record):
    name: str
    evidence: str
    handles: tuple[int, ...] = ()


class PassesChecked(Stored):
    faulty: FaultyPass | None
