"""A root cause, and what tells it from another. docs/hunting.md describes the fields."""

from typing import Literal

from packaging.version import Version
from pydantic import ConfigDict, Field

from opgap.artifacts.formats import FORMAT, Record

CPU_KERNELS = "portable"
ANY_OPERATOR = "any"


class Cause(Record):
    model_config = ConfigDict(populate_by_name=True, serialize_by_alias=True)

    backend: str
    """Whose it is. What fails without the delegate too is the CPU kernels'."""
    kind: Literal["wrong", "crash"]
    ops: tuple[str, ...]
    at: str
    """The last of them that no addition can stand in for."""
    conditions: tuple[str, ...] = ()
    signature: str = ""
    """Where a crash is raised."""
    is_vague: bool = False
    """Crashes of many causes end at that place."""
    said: str = ""
    pass_name: str | None = Field(default=None, alias="pass")

    def is_same_as(self, other: "Cause") -> bool:
        """In doubt it is, since a duplicate costs a reader more than a second look does."""
        if (self.backend, self.kind, self.signature) != (
            other.backend,
            other.kind,
            other.signature,
        ):
            return False
        if self.signature and not self.is_vague:
            return True
        ours, theirs = {*self.conditions}, {*other.conditions}
        if ANY_OPERATOR in (self.at, other.at):
            general, special = (ours, theirs) if self.at == ANY_OPERATOR else (theirs, ours)
            return (self.at == other.at and general == special) or (
                bool(general) and general <= special
            )
        are_apart = ours and theirs and ours.isdisjoint(theirs)
        return self.at == other.at and not are_apart

    @property
    def title(self) -> str:
        needs = f" ({', '.join(self.conditions)})" * bool(self.conditions)
        is_any = self.at == ANY_OPERATOR and len(self.ops) == 1
        return f"{'any operator' if is_any else ' + '.join(self.ops)}{needs}"


class Finding(Cause):
    format: int = FORMAT
    id: str
    target: str
    """The first that showed it, without its environment."""
    first_run: str
    count: int = 1
    """How often hunts have met it."""
    fails_in: dict[str, bool] = Field(default={})
    """By release of ExecuTorch, as it was when last tried."""
    repro: str = ""
    """The script, where the store is now."""

    @property
    def fixed_in(self) -> str | None:
        """The first release that works, of those after the last that does not."""
        fixed = None
        for release in sorted(self.fails_in, key=Version):
            fixed = None if self.fails_in[release] else fixed or release
        return fixed

    def seen(self, release: str, fails: bool) -> "Finding":
        update = {"fails_in": {**self.fails_in, release: fails}, "count": self.count + fails}
        return self.model_copy(update=update)
