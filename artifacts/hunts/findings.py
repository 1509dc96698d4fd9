"""A root cause, and what tells it from another. docs/hunting.md describes the fields."""

import re
from difflib import SequenceMatcher
from typing import Literal

from packaging.version import Version
from pydantic import ConfigDict, Field

from opgap.artifacts.formats import FORMAT, Record

CPU_KERNELS = "portable"
ANY_OPERATOR = "any"
TRANSPOSED = "transposed"
STATE = "state"
# A backend deals with these once for the whole program, and not in each operator.
_OF_THE_PROGRAM = STATE, "float64"
_DTYPES = re.compile(r"\b(dtype|integers|bool|(float|int)\d+)\b")
_FILLS = {"fill", "full", "full_like"}
_LEAST_LIKENESS = 0.7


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
    said: str = ""
    pass_name: str | None = Field(default=None, alias="pass")

    def is_same_as(self, other: "Cause") -> bool:
        """In doubt it is, since a duplicate costs a reader more than a second look does."""
        if self.backend != other.backend:
            # ExecuTorch itself divides the state among the delegates.
            has_state = STATE in self.conditions and STATE in other.conditions
            return has_state and self.signature == other.signature and self._is_worded_like(other)
        # An input whose strides are ignored gives wrong values or wrong shapes, by chance.
        if TRANSPOSED in self.conditions and TRANSPOSED in other.conditions:
            return True
        if self.kind != other.kind:
            return False
        if self.family and self.family == other.family:
            return True
        if self._is_in_pass_of(other):
            return True
        if self.signature == other.signature:
            return self._is_like(other)
        # One oversight, such as of a default argument, is often made in several places.
        has_same_needs = self.at == other.at or self.conditions == other.conditions != ()
        return has_same_needs and self._is_worded_like(other)

    @property
    def family(self) -> tuple[str, ...]:
        """For a mistake that shows on many operators, and in another place on each."""
        if self.kind == "wrong":
            return tuple(it for it in _OF_THE_PROGRAM if it in self.conditions)[:1]
        # The partitioner has taken a dtype that the backend lacks.
        if self.pass_name and _DTYPES.search(" ".join([*self.conditions, self.said])):
            return self.pass_name, self.signature.partition(" in ")[0]
        # The delegate is given an input of which it needs only the shape.
        return ("fills",) if self.at in _FILLS and self.backend != CPU_KERNELS else ()

    def _is_in_pass_of(self, other: "Cause") -> bool:
        """A pass that matches a pattern of operators fails on each form of it."""
        is_same_pattern = len(self.ops) == len(other.ops) > 1 and self.signature == other.signature
        has_pass = self.pass_name is not None and self.pass_name == other.pass_name
        return has_pass and (
            is_same_pattern or (self.at, len(self.ops)) == (other.at, len(other.ops))
        )

    def _is_like(self, other: "Cause") -> bool:
        ours, theirs = {*self.conditions}, {*other.conditions}
        # A CPU kernel's crash is at the very check that fails. A delegate has few places to fail.
        is_precise = self.backend == CPU_KERNELS and ":" in self.signature
        if is_precise or (self.signature and ours & theirs) or self._is_worded_like(other):
            return True
        if ours and ours == theirs and {*self.ops} & {*other.ops}:
            return True
        if self.at == other.at:
            return bool(ours & theirs or not (ours and theirs))
        general = ours if self.at == ANY_OPERATOR else theirs
        is_covered = bool(general) and general <= ours & theirs
        return ANY_OPERATOR in (self.at, other.at) and (is_covered or self.ops[-1] == other.ops[-1])

    def _is_worded_like(self, other: "Cause") -> bool:
        """One check in Python refuses many operators, and names each."""
        first, second = sorted(it.said.split() for it in (self, other))
        likeness = SequenceMatcher(None, first, second).ratio()
        return all(" in " in it.signature for it in (self, other)) and likeness >= _LEAST_LIKENESS

    @property
    def title(self) -> str:
        needs = f" ({', '.join(self.conditions)})" * bool(self.conditions)
        return " + ".join(self.ops) + needs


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
    is_reported: bool = False
    """A hunt that was stopped has reported nothing."""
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
