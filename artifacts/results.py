"""What each stage hands to the next: a reference into the store, and the names of its files."""

from typing import Literal

from pydantic import Field

from opgap.artifacts.formats import FORMAT, Record
from opgap.artifacts.report import (
    Culprit,
    Departure,
    Fingerprint,
    InputSummary,
    OperatorCounts,
    OutputGap,
    RanOn,
    SizeReport,
    Trial,
)
from opgap.artifacts.store import Stored
from opgap.configs.dims import Extent, Size
from opgap.configs.targets import Capture

ATEN_PROGRAM = "program.pt2"
INPUTS = "inputs.parquet"
CALIBRATION = "calibration.parquet"
EAGER_OUTPUTS = "eager.parquet"
HANDLES = "handles.parquet"
REFERENCE = "reference.parquet"
PLAN = "plan.parquet"
PTE = "program.pte"
ETRECORD = "etrecord.bin"
ETDUMP = "etdump.etdp"
DEBUG_BUFFER = "debug_buffer.bin"
DUMP_LAYOUT = "dump_layout.json"
NODES = "nodes.parquet"
IR_BUNDLE = "ir.zip"
DEVICE = "device.parquet"
GAPS = "gaps.parquet"
PICTURES = "pictures.json"
USER_CODE = "code.zip"

Scalar = bool | int | float | str | None


class Argument(Record):
    """One leaf of the model's arguments. Export turns a Python scalar into a constant."""

    name: str
    dtype: str | None = None
    """None for a constant."""
    channels_last: bool = False
    constant: Scalar = None
    extents: dict[int, Extent] = Field(default={})
    """The dynamic axes."""
    number: Extent | None = None
    """The model takes a Python int that varies, and the program a scalar tensor that holds it."""


class Sizing(Record):
    """The sizes of a dynamic model's samples."""

    of_sample: tuple[Size, ...]
    traced: Size
    """Where export saw the model. It would have fixed a dimension at 0 or 1."""
    fixed: tuple[Size, ...]
    """For a backend that needs a program for each size."""
    revisit: tuple[int, int] | None = None
    """Two samples with the same inputs, which have a smaller one between them."""

    @property
    def distinct(self) -> list[Size]:
        """In ascending order."""
        by_values = {tuple(size.values()): size for size in self.of_sample}
        return [by_values[values] for values in sorted(by_values)]

    def samples_at(self, size: Size) -> tuple[int, ...]:
        return tuple(number for number, other in enumerate(self.of_sample) if other == size)


class UserCode(Record):
    """The model's own code, for a graph with operators that only it defines."""

    module: str
    """What to import from the entry's copy of that code."""
    source: str
    import_path: str


class Exported(Stored):
    arguments: tuple[Argument, ...]
    output_names: tuple[str, ...]
    inputs: InputSummary
    fingerprint: Fingerprint
    weight_bytes: int
    is_random: bool
    is_quantized: bool
    """The model came with quantize operators of its own."""
    diverging_module: str | None
    """The first module whose exported operators disagree with eager PyTorch."""
    warnings: tuple[str, ...]
    half: Stored | None = None
    """The export of `model.half()`, if a target needs it and the model allows it."""
    user_code: UserCode | None = None
    sizing: Sizing | None = None
    is_symbolic: bool = False
    """Some size or integer in the graph is only known at run time."""

    @property
    def given_samples(self) -> int:
        """They come before those that were resized."""
        return self.inputs.samples - self.inputs.resized_samples

    @property
    def calibration(self) -> tuple[str, range]:
        """The file and the samples to calibrate on."""
        count = self.inputs.calibration_samples
        return (CALIBRATION, range(count)) if count else (INPUTS, range(self.given_samples))

    def samples_at(self, size: Size | None) -> tuple[int, ...]:
        """With None, all of them."""
        if size and self.sizing:
            return self.sizing.samples_at(size)
        return tuple(range(self.inputs.samples))


class Handled(Stored):
    operators: int
    outputs: tuple[tuple[int, int] | None, ...]
    """The handle and output index behind each output, or None for an input that is returned."""


class Partitioned(Stored):
    program: Stored
    """The ATen program to lower. A float32 target lowers the reference program itself."""
    partitions: int
    border_bytes: int | None = None
    decomposed: tuple[int, ...] = ()
    """The handles of withdrawn operators that the backend would have kept whole."""
    splits_operators: bool = False
    """A delegated operator was decomposed into several compute nodes."""
    departure: Departure | None = None
    quantized_weight_share: float | None = None
    fixed_size: Size | None = None
    """Of a dynamic model, the only one that this program takes."""
    is_rewritten: bool
    """The quantizer's passes changed the model's results before anything was quantized."""
    warnings: tuple[str, ...]


class Tap(Record):
    """A node whose value the tapped program returns, and the operator output that it stands for."""

    node_id: str
    debug_handle: int
    output_index: int
    pattern: str
    """The operator and those that read it. Taps with one pattern disturb a backend alike."""
    is_model_output: bool
    scale: float | None = None
    zero_point: int | None = None
    dtype: str = "float32"
    is_narrowed: bool = False
    """It is int64, and is returned as int32."""
    is_symbolic: bool = False
    """It is a Python number, and is returned as a scalar tensor."""

    @property
    def kind(self) -> Literal["operator", "symbolic"]:
        return "symbolic" if self.is_symbolic else "operator"


class Built(Stored):
    """One program. It returns mutated inputs, then the model's outputs, then the taps."""

    runnable: str = PTE
    size_bytes: int | None
    """Of the .pte. None if there is none that could be deployed."""
    is_delegated: bool = True
    is_stateful: bool
    output_positions: tuple[int, ...]
    """Where the model's computed outputs are, counted back from the last output."""
    taps: tuple[Tap, ...] = ()
    tap_positions: tuple[int, ...] = ()
    passes: int = 1
    """How many programs the taps are divided among."""
    tap_bytes: int = 0


class Instrumented(Record):
    """The programs that show intermediate tensors."""

    tapped: Built | None = None
    later_passes: tuple[Built, ...] = ()
    """With the taps that did not fit into `tapped`."""
    recorded: Built | None = None
    dump_failure: str | None = None
    tap_failure: str | None = None


class Lowered(Instrumented):
    shipped: Built | None
    """None for an import, which was lowered elsewhere."""
    is_deferred: bool = False
    """The execute stage builds the other programs, if the shipped one gives it a reason."""


class Ran(Stored):
    """The shipped program's outputs."""

    ran_on: RanOn
    device: str
    latency_ms: float | None
    driver: str | None = None
    repeats_differ: bool | None = None
    samples: tuple[int, ...] | None = None
    """Those that ran. None for all."""
    left_out: str | None = None
    """Why the device could not run some."""

    def samples_of(self, exported: Exported) -> tuple[int, ...]:
        return exported.samples_at(None) if self.samples is None else self.samples


class Captured(Stored):
    """The tensors from taps or from a dump, with a copy of the shipped program's outputs."""

    method: Capture = "taps"
    taps: tuple[Tap, ...]
    is_faithful: bool
    is_exact: bool = False
    has_nodes: bool = False
    has_devtools_files: bool = False
    passes: int = 1


class Executed(Record):
    shipped: Ran
    tapped: Captured | None
    dumped: Captured | None = None
    dump_failure: str | None = None
    tap_failure: str | None = None
    built_late: Instrumented | None = None
    is_spared: bool = False
    """The shipped program gave no reason to build the others."""


class Compared(Stored):
    verdict: Literal["pass", "gap"]
    sqnr_db: float | None
    outputs: tuple[OutputGap, ...]
    operators: OperatorCounts
    culprits: tuple[Culprit, ...]
    taps_faithful: bool | None
    captured_by: Capture | None = None
    tensors: Stored
    """The entry whose device tensors the table describes."""
    warnings: tuple[str, ...] = ()
    sizes: tuple[SizeReport, ...] = ()
    by_sample: dict[int, float | None] = Field(default={})
    """Each sample's SQNR."""
    failing_samples: tuple[int, ...] = ()
    """Worst first."""
    trials: tuple[Trial, ...] = ()
    has_pictures: bool = True

    @property
    def worst_sample(self) -> int:
        return self.failing_samples[0] if self.failing_samples else 0


class NotRun(Record):
    """In place of a stage's result, when this machine lacks what the stage needs."""

    reason: str


class Checkup(Record):
    """How far this machine gets with a backend."""

    backend: str
    can_lower: bool = False
    can_execute: bool = False
    ran_on: RanOn | None = None
    device: str | None = None
    mend: str | None = None


class Picture(Record):
    """A culprit's own error on one sample, small enough to draw."""

    shape: tuple[int, ...]
    value_range: tuple[float, float]
    right: tuple[int, ...]
    wrong: tuple[int, ...]
    """Histograms over `value_range`."""
    error_range: tuple[float, float]
    errors: tuple[int, ...]
    nonfinite: int
    error_map: tuple[tuple[float | None, ...], ...]
    """The largest error over the last two axes, pooled. None where a NaN or Inf differs."""
    by_channel: tuple[float | None, ...]
    """The same along axis 1 of a tensor with more than two."""


class Pictures(Record):
    format: int = FORMAT
    by_culprit: tuple[Picture | None, ...]
