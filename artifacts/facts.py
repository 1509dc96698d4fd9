"""What exporting a model finds out: its methods, samples, sizes and state."""

import math

from pydantic import Field
from typing_extensions import Self

from opgap.artifacts.files import CALIBRATION, INPUTS
from opgap.artifacts.formats import Record
from opgap.artifacts.report.schema import InputSummary
from opgap.configs.dims import Extent, Size
from opgap.configs.precisions import Precision, precision_of
from opgap.configs.targets import FORWARD

TOKENS = "tokens"
"""The dimension of a generating decoder: how many it takes in one call."""
Scalar = bool | int | float | str | None
_MOST_BORROWED = 32


class Argument(Record):
    """One leaf of the model's arguments. Export turns a Python scalar into a constant."""

    name: str
    dtype: str | None = None
    """None for a constant."""
    channels_last: bool = False
    dim_order: tuple[int, ...] | None = None
    """Its axes in memory, outermost first, where that is neither of the usual two layouts."""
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
    mixed: tuple[int, ...] = ()
    """The samples whose calls have several sizes. `of_sample` has their first."""
    heavy: tuple[int, ...] = ()
    """The resized samples that compute so much that they are tapped only if they fail."""

    @property
    def distinct(self) -> list[Size]:
        """In ascending order."""
        by_values = {
            tuple(it.values()): it for at, it in enumerate(self.of_sample) if at not in self.mixed
        }
        return [by_values[values] for values in sorted(by_values)]

    def samples_at(self, size: Size) -> tuple[int, ...]:
        alike = (number for number, other in enumerate(self.of_sample) if other == size)
        return tuple(number for number in alike if number not in self.mixed)


class UserCode(Record):
    """The model's own code, for a graph with operators that only it defines."""

    module: str
    """What to import from the entry's copy of that code. Empty for a script."""
    source: str
    import_path: str
    defining_modules: tuple[str, ...] = ()
    """Those that torch knows the operators to come from."""


class Decision(Record):
    """An integer output that rounding can flip."""

    output: int
    unordered_axis: int | None = None
    """Of a top-k, where it matters which are chosen and not in what order."""
    copies: int = 1
    """How often each choice is repeated, as when a mask is enlarged."""
    is_yes_or_no: bool = False


class OutputPart(Record):
    name: str
    join: int
    """The handle of the operator that joins it with the others."""


class OutputLayout(Record):
    """What the graph says of an output."""

    method: str
    output: int
    parts: tuple[OutputPart, ...] = ()
    scores: tuple[int, int] | None = None
    """Of an argmax, the handle and output index of what it reads."""
    unflattened: tuple[int, ...] | None = None
    """Its shape before a last reshape merged some axes."""


class Interface(Record):
    """What one method takes and gives."""

    arguments: tuple[Argument, ...]
    outputs: int
    """With its written inputs, which come last."""
    written_inputs: tuple[int, ...] = ()
    written_buffers: tuple[str, ...] = ()
    traced: Size = Field(default={})
    """Where export saw it."""
    decisions: tuple[Decision, ...] = ()
    nesting: tuple[str, str] | None = None
    """Of its arguments and of its result, as a program declares them."""


class Prompts(Record):
    """Of a model that generates. Each is a sample."""

    labels: tuple[str, ...]
    first_calls: tuple[int, ...]
    """The call that gives its first token. Each later one gives another."""
    decoder: str
    """The method that returns logits."""


class ModelFacts(Record):
    """What exporting a model found out."""

    arguments: tuple[Argument, ...]
    """Of its first method."""
    output_names: tuple[str, ...]
    """Of all its methods, one after another."""
    inputs: InputSummary
    weight_bytes: int
    is_random: bool
    is_quantized: bool
    """The model came with quantize operators of its own."""
    diverging_module: str | None = None
    """The first module whose exported operators disagree with eager PyTorch."""
    warnings: tuple[str, ...]
    sizing: Sizing | None = None
    is_symbolic: bool = False
    """Some size or integer in the graph is only known at run time."""
    dtype: str = "float32"
    """The narrowest float dtype that it computes in."""
    methods: dict[str, Interface] = Field(default={})
    state: tuple[str, ...] = ()
    """Its mutable buffers. Methods that share one have the same name for it."""
    schedule: tuple[tuple[str, ...], ...] = ()
    """The method of each call of each sample. Empty if every sample is one call of the first."""
    calibration_schedule: tuple[tuple[str, ...], ...] = ()
    prompts: Prompts | None = None
    diverging_call: tuple[int, int] = (0, 0)
    """The sample and the call at which `diverging_module` does."""
    tap_samples: int | None = None
    """How many of the given samples every target taps. None for all."""
    constant_outputs: str | None = None
    """What to tell the user, if no output varies on these samples."""
    why_unjudged: str | None = None
    """Why no program can pass with this model and these samples."""
    has_integer_weights: bool = False
    has_large_outputs: bool = False
    """Over many calls, as logits are. Few calls are then tapped, and only their outputs copied."""

    @property
    def interfaces(self) -> dict[str, Interface]:
        if self.methods:
            return self.methods
        traced = self.sizing.traced if self.sizing else {}
        only = Interface(arguments=self.arguments, outputs=len(self.output_names), traced=traced)
        return {FORWARD: only}

    def with_contiguous_inputs(self) -> Self:
        def plain(interface: Interface) -> Interface:
            layout = {"dim_order": None, "channels_last": False}
            arguments = (it.model_copy(update=layout) for it in interface.arguments)
            return interface.model_copy(update={"arguments": tuple(arguments)})

        methods = {name: plain(it) for name, it in self.interfaces.items()}
        return self.model_copy(update={"methods": methods})

    @property
    def first_method(self) -> str:
        return next(iter(self.methods), FORWARD)

    def outputs_of(self, method: str) -> slice:
        """Its share of anything that is listed for each of the model's outputs."""
        counts = [it.outputs for it in self.interfaces.values()]
        index = [*self.interfaces].index(method)
        return slice(sum(counts[:index]), sum(counts[: index + 1]))

    def calls_of(self, sample: int, table: str = INPUTS) -> tuple[str, ...]:
        schedule = self.schedule if table == INPUTS else self.calibration_schedule
        return schedule[sample] if schedule else (self.first_method,)

    @property
    def precision(self) -> Precision:
        return precision_of(self.dtype, self.is_quantized)

    @property
    def reference_precision(self) -> str:
        """Of the model that programs are compared with."""
        return "quantized" if self.is_quantized or self.has_integer_weights else self.dtype

    @property
    def given_samples(self) -> int:
        """They come before those that were resized."""
        return self.inputs.samples - self.inputs.resized_samples

    @property
    def own_samples(self) -> int:
        """The given ones that opgap has not made up. They come first."""
        return self.given_samples - self.inputs.added_samples

    @property
    def open_samples(self) -> range:
        """The test samples that a search may look at. The others are there to check its result."""
        return range(0, self.given_samples, 2)

    def calibration(self, spares_samples: bool = False) -> tuple[str, range]:
        """The file and the samples to calibrate on. Of many test samples, it takes a few."""
        if count := self.inputs.calibration_samples:
            return CALIBRATION, range(count)
        if not (spares_samples or self.tap_samples):
            return INPUTS, range(self.given_samples)
        return INPUTS, self.open_samples[:: math.ceil(len(self.open_samples) / _MOST_BORROWED)]

    def is_heavy(self, sample: int) -> bool:
        return bool(self.sizing and sample in self.sizing.heavy)

    def is_usually_tapped(self, sample: int) -> bool:
        is_spared = (self.tap_samples or math.inf) <= sample < self.given_samples
        return not (is_spared or self.is_heavy(sample))

    def samples_at(self, size: Size | None) -> tuple[int, ...]:
        """With None, all of them."""
        if size and self.sizing:
            return self.sizing.samples_at(size)
        return tuple(range(self.inputs.samples))
