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
_OF_THE_PROGRAM = {STATE, "float64"}
_LAYOUTS = {TRANSPOSED, "channels_last"}
_DTYPES = {"integers", "bool", "float64"}
_NAMED_DTYPE = re.compile(r"\b(dtype|bool|(float|int)\d+)\b")
_FILLS = re.compile(r"fill|full|(ones|zeros|full)_like")
# The code for one is mostly a copy of that for the other.
_TWINS = {"min": "max", "amin": "amax", "argmin": "argmax", "minimum": "maximum"}
_TWINS |= dict.fromkeys(("gt", "le", "lt"), "ge")
_LEAST_LIKENESS = 0.7
_WORDS_OF_A_REASON = 16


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
        if self.marks & other.marks:
            return True
        if self.kind != other.kind:
            return False
        if self._is_in_pass_of(other):
            return True
        if self.signature == other.signature:
            return self._is_like(other)
        # One oversight, such as of a default argument, is often made in several places.
        has_same_needs = self._is_at_like(other) or {*self.conditions} & {*other.conditions}
        return bool(has_same_needs) and self._is_worded_like(other)

    @property
    def marks(self) -> set[tuple[str, ...]]:
        """Of mistakes that show on many operators, and in another place on each."""
        needs = {*self.conditions}
        # An input whose strides are ignored gives wrong values or wrong shapes, by chance.
        marks: set[tuple[str, ...]] = {(it,) for it in needs & {TRANSPOSED}}
        if self.at == ANY_OPERATOR and needs & _LAYOUTS:
            marks.add((self.kind, "layout"))
        if self.pass_name:
            marks |= {(self.pass_name, it) for it in needs & _DTYPES}
        if self.kind == "wrong":
            marks |= {(self.kind, it) for it in needs & _OF_THE_PROGRAM}
        elif self.backend != CPU_KERNELS:
            # The partitioner has taken a dtype that the backend lacks.
            if needs & _DTYPES or (self.pass_name and _NAMED_DTYPE.search(self.said)):
                marks.add((self.kind, "dtype"))
            # The delegate is given an input of which it needs only the shape.
            if any(map(_FILLS.fullmatch, (self.at, *self.ops))):
                marks.add((self.kind, "fill"))
        return marks

    def _is_at_like(self, other: "Cause") -> bool:
        """A backend gets most of the one's core operators for the other too."""
        ours, theirs = ({_TWINS.get(op, op) for op in it.at.split("+")} for it in (self, other))
        return len(ours & theirs) >= _LEAST_LIKENESS * min(len(ours), len(theirs))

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
        if self._is_at_like(other):
            need_dtypes = ours & _DTYPES and theirs & _DTYPES
            return bool(ours & theirs or need_dtypes or not (ours and theirs))
        general = ours if self.at == ANY_OPERATOR else theirs
        is_covered = bool(general) and general <= ours & theirs
        return ANY_OPERATOR in (self.at, other.at) and (is_covered or self.ops[-1] == other.ops[-1])

    def _is_worded_like(self, other: "Cause") -> bool:
        """One check refuses many operators, and names each. A short status says nothing."""
        first, second = sorted(it.said.split() for it in (self, other))
        is_python = all(" in " in it.signature for it in (self, other))
        is_telling = is_python or min(len(first), len(second)) >= _WORDS_OF_A_REASON
        return is_telling and SequenceMatcher(None, first, second).ratio() >= _LEAST_LIKENESS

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
