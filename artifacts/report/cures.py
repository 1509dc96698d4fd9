"""The report's parts on what `opgap fix` found."""

from pydantic import Field

from opgap.artifacts.report.metrics import MetricReport
from opgap.artifacts.report.parts import ReportPart, Verdict


class Standing(ReportPart):
    """What a user weighs when choosing between two programs."""

    verdict: Verdict
    sqnr_db: float | None = None
    delegated: int = 0
    latency_ms: float | None = None
    program_bytes: int | None = None
    metrics: tuple[MetricReport, ...] = ()
    kl: float | None = None


class FrontPoint(ReportPart):
    program_bytes: int
    """An estimate, if it was only simulated."""
    figure: float | None
    passes: bool
    is_lowered: bool
    latency_ms: float | None = None
    what: str


class Unseen(ReportPart):
    """The backend's figures on the samples that neither calibration nor the search saw."""

    metrics: tuple[MetricReport, ...] = ()
    kl: float | None = None
    top1_agreement: float | None = None


class Cure(ReportPart):
    """What `opgap fix` changed. The cell's own verdict says whether that was enough."""

    changes: tuple[str, ...]
    before: Standing
    attempts: int
    """The programs that were lowered."""
    simulated_trials: int = 0
    is_out_of_time: bool = False
    notes: tuple[str, ...] = ()
    front: tuple[FrontPoint, ...] = ()
    """By size, those that no smaller one beats, and all that were lowered."""
    max_bytes: int | None = None
    unseen_samples: tuple[int, ...] = ()
    """Those that neither calibration nor the search saw."""
    unseen_sqnr_db: float | None = None
    unseen: Unseen | None = None
    sweep_lines: str = ""
    script_lines: str = ""
    script_files: dict[str, str] = Field(default={})
    """What those import besides torch, torchao and ExecuTorch, by its file's name."""
    weights_file: str | None = None
    """What both kinds of lines call the cell's `files.weights`."""
    quantized_weight_share: float | None = None
    """Of the weights of linear layers and convolutions, the share that stays quantized."""
