"""The report's parts on calls, state and generated tokens."""

import math
from typing import Literal

from opgap.artifacts.report.parts import ReportPart, Verdict

_LEAST_KL = 1e-10
TokenFault = Literal["noise", "cache", "position", "operator", "export", "unknown"]


class CallReport(ReportPart):
    sample: int
    call: int
    method: str
    verdict: Verdict
    sqnr_db: float | None = None


class StateGap(ReportPart):
    """A mutable buffer or a written input, against the float model's after each call."""

    name: str
    handle: int
    module: str
    sqnr_db: float | None
    """The worst, of the elements that a call changed."""
    first_call: int | None = None
    """The first after which it misses the cell's limit, or is written in the wrong place."""
    misplaced: str | None = None
    """Which rows the device wrote, if they were not the float model's."""


class FreeRun(ReportPart):
    """The app's loop on the device's own outputs."""

    sample: int
    calls: int
    first_divergence: int | None = None
    """The first call with another method, other shapes or other integers than the float model's."""
    first_item: int | None = None
    """Where the two results first differ, if they are lists."""
    matches: bool
    reference_result: str
    device_result: str
    problem: str | None = None
    """Why it did not come to an end."""


class Position(ReportPart):
    """One generated token, as the mean over the prompts that come this far."""

    top1_agreement: float
    kl: float | None


class LayerGap(ReportPart):
    name: str
    sqnr_db: float | None
    """Of its output, with all the error that has accumulated so far."""
    harm_kl: float | None = None
    """Of the float model's logits, with this layer's error alone."""


class Generation(ReportPart):
    top1_agreement: float
    kl: float | None
    first_divergence: int | None
    prompts: tuple[str, ...]
    reference_text: tuple[str, ...]
    device_text: tuple[str, ...]
    min_top1_agreement: float
    max_kl: float
    by_position: tuple[Position, ...]
    layers: tuple[LayerGap, ...] = ()
    """The most harmful first."""
    diagnosis: TokenFault | None = None
    """What kind of error makes the cell a gap."""

    @property
    def level_db(self) -> float:
        """KL grows with the noise's power, so this can be compared as an SQNR is."""
        is_broken = self.kl is None or math.isinf(self.kl)
        return -1000.0 if is_broken else -10 * math.log10(max(self.kl or 0, _LEAST_KL))
