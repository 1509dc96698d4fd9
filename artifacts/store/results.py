"""What each stage hands to the next: a reference into the store, with the engine's records."""

from pydantic import Field
from typing_extensions import Self

from opgap.artifacts.facts import ModelFacts, OutputLayout, UserCode
from opgap.artifacts.formats import Record
from opgap.artifacts.records import Binary, Comparison, Replay, TensorCapture
from opgap.artifacts.report.schema import Departure, Fingerprint, Timing
from opgap.artifacts.store.local import Stored
from opgap.configs.dims import Size


class OwnLowering(Stored):
    """What a script or a recipe made, or the finished program that the user gave."""

    backend: str
    precision: str
    input_dtype: str | None = None
    """What it takes in place of the model's float32 inputs."""
    method: str | None = None
    """What it calls the only method, if the model or a piece of one has another name for it."""
    delegates: tuple[str, ...] = ()
    """The id of each delegate in the program."""
    has_program: bool = False
    has_data: bool = False
    has_graph: bool = False
    """It lowered another graph than the model's, such as a quantized one."""
    has_quantizer: bool = False
    loose_passes: str = ""
    """What to call the passes that changed that graph before any lowering."""
    failure: str | None = None
    """How the lowering ended, if it made no program."""
    no_replay: str | None = None
    """Why opgap cannot repeat its steps."""
    warnings: tuple[str, ...] = ()


class Exported(ModelFacts, Stored):
    fingerprint: Fingerprint
    casts: dict[str, Stored] = Field(default={})
    """By dtype, the export of `model.to(dtype)`, if a target needs it and the model allows it."""
    user_code: UserCode | None = None
    libraries: tuple[str, ...] = ()
    """Those that the user's code loaded, which may hold kernels for the runtime."""
    own: OwnLowering | None = None
    drives: Stored | None = None
    """The app's own loops."""
    scoring: Stored | None = None
    """The labels, and the user's own metrics."""


class Handled(Stored):
    operators: int
    outputs: tuple[tuple[int, int] | None, ...]
    """The handle and output index behind each output, or None for an input that is returned."""
    layouts: tuple[OutputLayout, ...] = ()


class Partitioned(Stored):
    program: Stored
    """The ATen program to lower. A float32 target lowers the reference program itself."""
    weights: Stored | None = None
    """What a search for a cure has changed in the model's."""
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
    no_plan: str | None = None
    """Why the user's own program has neither a plan nor taps."""

    def renamed(self, entry: str) -> Self:
        program = Stored(entry=entry) if self.program.entry == self.entry else self.program
        return self.model_copy(update={"entry": entry, "program": program})


class Built(Binary, Stored):
    pass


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
    """The other programs are only built if the shipped one gives a reason."""


class Ran(Replay, Stored):
    times: Stored | None = None
    timed: Stored | None = None
    """Where later runs find its latency."""


class Timed(Stored):
    """Each run has a copy of its figures, so newer ones can take its place."""

    run: str
    latency_ms: float
    timing: Timing
    times: Stored | None


class Captured(TensorCapture, Stored):
    pass


class Executed(Record):
    shipped: Ran
    tapped: Captured | None
    dumped: Captured | None = None
    dump_failure: str | None = None
    tap_failure: str | None = None
    is_spared: bool = False
    """The shipped program gave no reason to build the others."""


class Compared(Comparison, Stored):
    tensors: Stored
    """The entry whose device tensors the table describes."""


class NotRun(Record):
    """In place of a stage's result, when this machine lacks what the stage needs."""

    reason: str
