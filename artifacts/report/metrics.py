"""The report's parts on a model's own metrics."""

from opgap.artifacts.report.parts import ReportPart


class MetricReport(ReportPart):
    name: str
    reference: float | None
    device: float | None
    """None for a NaN or an infinity."""
    holds: bool
    samples: int
    interval: tuple[float, float] | None = None
    """95%, of `device`."""
    change_interval: tuple[float, float] | None = None
    """95%, of `device` less `reference`."""
    lower_is_better: bool = False
    max_worsening: float | None = None
    bound: float | None = None
    percentile: float | None = None
    """If set, the figures are those that this share of single samples reaches."""
    too_few_samples: bool = False
    """Other samples might well come out on the other side of the limit."""
    judges: tuple[str, ...] = ()
    """The outputs for which it takes the place of the limit in dB."""
    why_not: str | None = None
    """Why there are none, though it holds."""

    @property
    def has_limit(self) -> bool:
        return self.max_worsening is not None or self.bound is not None


class Flip(ReportPart):
    """A sample that the device answers otherwise than the float model."""

    sample: int
    name: str
    reference: str | None
    device: str | None
    label: str | None = None
