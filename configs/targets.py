"""Targets: what a model is checked on. Each backend describes its own, without importing torch."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

import yaml
from pydantic import BeforeValidator, ValidationInfo, model_validator
from typing_extensions import Self

from opgap.configs.cores import CORES, CoreName
from opgap.configs.devices import RunnerDevice
from opgap.configs.environments import crossed_name
from opgap.configs.lowering_options import BackendOptions, EdgeOptions
from opgap.configs.overrides import (
    CALIBRATIONS,
    EVERY_OPERATOR,
    FLOAT,
    HALF,
    LAYER_WAYS,
    REWRITES,
    SMOOTH,
    WEIGHTS,
    Finer,
    Override,
)
from opgap.configs.precisions import FP16, STANDARD, Precision
from opgap.configs.rules import Names, Rules, for_model
from opgap.configs.schema import (
    Decibels,
    Megabytes,
    Name,
    Settings,
    as_list,
    choose,
    folder_of,
    problem,
)

FORWARD = "forward"
"""What ExecuTorch calls the only method of a program."""
IMPORTED = "etdump"
SCRIPT = "script"
PROGRAM = "program"
CHANGES = (
    "rules",
    "overrides",
    "initialize_buffers",
    "contiguous_inputs",
    "edge_compile_config",
    "backend_config",
    "skip_passes",
)
Capture = Literal["taps", "dump"]


class Target(Settings):
    """What the report and the comparison need to know, wherever the program comes from."""

    precisions: ClassVar[tuple[Precision, ...]]
    """The first is the default."""
    title: ClassVar[str] = "The delegate"
    cpu_title: ClassVar[str] = "{}"
    """Who is at fault for an operator that is not delegated, with {} for its kernel."""
    device_options: ClassVar[tuple[str, ...]] = ("device", "cpu", "tap_memory_mb")
    """They say how a program is run. A rerun reads them again from the sweep file."""
    report_options: ClassVar[tuple[str, ...]] = (
        "name",
        "min_sqnr_db",
        "devtools",
        "environment",
        "runs_in",
    )
    """They are no part of the lowering, and a rerun keeps them."""
    without_etdump: ClassVar[str] = ""
    """Why its programs give no ETDump, if they do not."""
    narrows_to_fp16: ClassVar[bool] = False
    """In fp16, its delegate takes float32 tensors and narrows them itself."""
    runs_on_arm: ClassVar[bool] = False
    """ExecuTorch's Arm build has its kernels, so an emulated core can run it."""
    varies_by_core: ClassVar[bool] = False
    """In a 16-bit float, its kernels for Arm can be far less exact than those for x86."""

    name: Name
    backend: str
    precision: str
    min_sqnr_db: Decibels | None = None
    tap_memory_mb: Megabytes | None = None
    initialize_buffers: bool = False
    contiguous_inputs: bool = False
    rules: Rules = Rules()
    overrides: Annotated[tuple[Override, ...], BeforeValidator(as_list)] = ()
    devtools: bool = False
    device: RunnerDevice | None = None
    cpu: CoreName | None = None
    """The emulated core that runs its program. It is written as `device: {cpu: NAME}`."""
    edge_compile_config: EdgeOptions = EdgeOptions()
    backend_config: BackendOptions = BackendOptions()
    skip_passes: Names = ()
    lowered_by: Literal["script", "recipe", "program"] | None = None
    """Where the lowering is the user's own, and not the backend's stock one."""
    environment: str | None = None
    """The one of the sweep's that it was crossed with."""
    runs_in: str | None = None
    """Another, whose runtime runs its program. It is written as `device: {environment: NAME}`."""
    _own_cast: str | None = None
    """What such a lowering has turned out to cast the model and its inputs to."""

    @classmethod
    def read_keys(cls, data: dict[str, Any], info: ValidationInfo) -> dict[str, Any]:
        if folder_of(info) and "cpu" in data:
            raise problem("write this as 'device: {cpu: NAME}'.", "cpu")
        if folder_of(info) and (given := data.keys() & {"environment", "runs_in"}):
            raise problem(
                "every target is crossed with the sweep's 'environments'. To choose its runtime,"
                " write 'device: {environment: NAME}'.",
                min(given),
            )
        device = data.get("device")
        if isinstance(device, dict) and "cpu" in map(str.lower, device):
            if len(device) > 1:
                raise problem(
                    "a device's 'cpu' is emulated here, and takes nothing else.", "device"
                )
            cpu = choose(next(iter(device.values())), CORES, "cpu", "device", *device)
            return {**data, "device": None, "cpu": cpu}
        if isinstance(device, dict) and "environment" in device:
            if len(device) > 1 or not device["environment"]:
                raise problem(
                    "a device's 'environment' names one of the sweep's, and takes nothing else.",
                    "device",
                )
            return {**data, "device": None, "runs_in": device["environment"]}
        return data

    @property
    def why_no_etdump(self) -> str:
        across = "A program that runs on another environment's runtime gets no ETDump."
        emulated = "A program that runs on an emulated core gets no ETDump."
        return across if self.runs_in else emulated if self.cpu else self.without_etdump

    @property
    def wants_fixed_shapes(self) -> bool:
        """Of a decoder. ExecuTorch's own runners keep a cache only over calls of one size."""
        words = self.device.runner if self.device else ()
        is_stock = any(Path(it).name.endswith("executor_runner") for it in words)
        return is_stock or not getattr(self, "has_dynamic_shapes", True)

    def on_core(self, cpu: str) -> Self:
        return self.model_copy(update={"cpu": cpu, "device": None})

    @property
    def plain_name(self) -> str:
        """As the sweep file has it."""
        return self.name.removesuffix(crossed_name("", self.environment))

    def crossed_with(self, environment: str | None) -> Self:
        name = crossed_name(self.plain_name, environment)
        return self.model_copy(update={"name": name, "environment": environment})

    @property
    def numerics(self) -> Precision:
        known_ones = STANDARD if self.lowered_by else self.precisions
        return next(known for known in known_ones if known.name == self.precision)

    @property
    def is_quantized(self) -> bool:
        return self.numerics.is_quantized

    @property
    def is_calibrated(self) -> bool:
        return self.is_quantized

    @property
    def precision_overrides(self) -> list[Override]:
        others = *REWRITES, *CALIBRATIONS, SMOOTH, WEIGHTS
        return [it for it in self.overrides if it.use not in others]

    @property
    def weights(self) -> Override | None:
        return next((it for it in reversed(self.overrides) if it.use == WEIGHTS), None)

    @property
    def quantizes_only_layers(self) -> bool:
        """Its overrides leave nothing to the usual quantizer."""
        later = itertools.takewhile(
            lambda it: it.use in (FLOAT, *LAYER_WAYS), reversed(self.precision_overrides)
        )
        return any(it.use == FLOAT and it.ops == EVERY_OPERATOR for it in later)

    @property
    def overrides_an_embedding(self) -> bool:
        ways = (LAYER_WAYS.get(override.use) for override in self.overrides)
        return any(way and way.op == "embedding" for way in ways)

    @property
    def spares_samples(self) -> bool:
        """If it has to calibrate on test samples, it leaves every second one unseen."""
        return any(override.use in (*CALIBRATIONS, SMOOTH, WEIGHTS) for override in self.overrides)

    @property
    def computes_in(self) -> str | None:
        """A narrower dtype that the delegate works in, though it takes float32 tensors."""
        return FP16.dtype if self.narrows_to_fp16 and self.numerics == FP16 else None

    @property
    def casts_to(self) -> str | None:
        """The dtype that the model and its inputs are cast to, if any."""
        if self.lowered_by:
            return self._own_cast
        return None if self.numerics.dtype in ("float32", self.computes_in) else self.numerics.dtype

    @property
    def changes(self) -> dict[str, Any]:
        """What it adds to the lowering, be that the backend's stock one or the user's own."""
        return self.model_dump(mode="json", include={*CHANGES}, exclude_defaults=True)

    @property
    def captures(self) -> tuple[Capture, ...]:
        """The ways in which its intermediate tensors may be read."""
        return ("taps",)

    @property
    def how_to_keep_in_float(self) -> str:
        return "Calibrate on more typical samples, or run 'opgap fix'."

    def how_to_exclude(self, model: str, handle: int) -> str:
        return "keep it on the CPU with opgap.partitioning"

    def known_fault(self, ops: Sequence[str]) -> str | None:
        """Advice for wrong delegated operators, where the backend is known to get such wrong."""
        return None

    def as_stock(self) -> Self:
        """The backend's own steps, on this machine."""
        return self.model_copy(update={"rules": Rules(), "overrides": (), "device": None})

    def for_model(self, name: str) -> Self:
        kept = for_model(self.rules.keep_on_cpu, name)
        rules = self.rules.model_copy(update={"keep_on_cpu": kept})
        update = {"rules": rules, "overrides": (own := for_model(self.overrides, name))}
        if any(override.use == HALF for override in own):
            update |= {
                "precision": HALF,
                "overrides": tuple(it for it in own if it.use in REWRITES),
            }
        return self.model_copy(update=update)

    def lowering_options(self) -> dict[str, Any]:
        """Everything about the target that can change its program."""
        unused = (*self.device_options, *self.report_options, *CHANGES, "lowered_by")
        options = self.model_dump(mode="json", exclude={*unused})
        if self.lowered_by:
            # A backend's options describe its stock lowering, and not the user's.
            options = {
                "backend": self.backend,
                "precision": self.precision,
                "lowered_by": self.lowered_by,
            }
        options |= {"initialize_buffers": False, "rules": {}, "overrides": [], **self.changes}
        return options | ({"returns_only_tensors": True} if self.device else {})


class BackendTarget(Target):
    """A backend at one precision. A backend's subclass describes it, and adds its options."""

    adapter: ClassVar[str] = "opgap.tasks.backends.base:Backend"
    """Its subclass of `Backend`, as module:class. Only workers import it."""
    runner_class: ClassVar[str] = "opgap.tasks.devices.runner:Runner"
    """What drives its `device`, as module:class."""
    partitioner_class: ClassVar[str] = ""
    """Empty for a backend without a delegate."""
    quantizer_class: ClassVar[str] = ""
    """Only of a quantizer that its adapter has to drive, to leave operators out."""
    delegate_id: ClassVar[str] = ""
    """As a program names the delegate."""
    dumped_names: ClassVar[str] = ""
    """A pattern that finds the node and the output index in a name from the delegate's dump."""
    profiled_kernels: ClassVar[Mapping[str, tuple[str, ...]]] = {}
    """For a pattern of the names in its profile, the edge operators that become such kernels."""
    converting_kernels: ClassVar[str] = ""
    """A pattern of those that only change a tensor's layout or dtype."""
    package_to_set_up: ClassVar[str] = ""
    """When a user's script first imports this, `set_up` runs."""
    entry_points: ClassVar[tuple[str, ...]] = ()
    """Its own wrappers of to_edge_transform_and_lower, as module:function."""
    quantizing_entry_points: ClassVar[tuple[str, ...]] = ()
    """Those that take a module and a quantizer, and prepare, calibrate and convert in one."""
    own_quantizer_lines: ClassVar[tuple[str, ...]] = ()
    """What a script that uses one of those has to know, before a cure changes its quantizer."""
    needs: ClassVar[Mapping[str, str]] = {}
    """The modules without which it cannot lower, and what pip has to install for each."""
    packages: ClassVar[tuple[str, ...]] = ()
    """The vendor's own, whose versions can change a result."""
    default_environment: ClassVar[Mapping[str, str]] = {}
    """Variables that every worker gets, unless the user has set them."""
    options_by_precision: ClassVar[Mapping[str, tuple[str, ...]]] = {}
    """Options that have to keep their defaults at any other precision."""
    has_dynamic_shapes: ClassVar[bool] = True
    runs_as_ir: ClassVar[bool] = False
    """Only a lowering that opgap has made or repeated can be run without a device."""
    passes_run_in_torch: ClassVar[bool] = False
    """After each pass of its delegate, PyTorch still computes what the graph stands for."""
    float_needs_cpu: ClassVar[bool] = False
    """Its delegate would take a float operator of a quantized model, and narrow it."""

    set_up: ClassVar[Callable[[], None] | None] = None
    """A step that comes before any import of the backend. An ImportError says what is missing."""

    @classmethod
    def complete(cls, data: dict[str, Any], info: ValidationInfo) -> dict[str, Any]:
        backend, names = data["backend"].lower(), [known.name for known in cls.precisions]
        precision = choose(
            data.get("precision", names[0]), names, f"{backend} precision", "precision"
        )
        return {
            "name": "-".join(filter(None, [backend, precision, data.get("cpu")])),
            **data,
            "backend": backend,
            "precision": precision,
        }

    @property
    def shares_edge(self) -> bool:
        """Its lowering is ExecuTorch's plain one, so taps can be added to the edge program."""
        return False

    @model_validator(mode="after")
    def _options_apply(self) -> Self:
        if self.rules != Rules() and not self.delegates:
            raise problem(f"{self.backend} has no delegate, so 'rules' do not apply.", "rules")
        if self.device and (self.devtools or "taps" not in self.captures):
            message = "a runner returns no dump. For one from a device, use 'opgap import'."
            raise problem(message, "device")
        if self.cpu and not self.runs_on_arm:
            message = f"an emulated core runs XNNPACK and the CPU kernels, and not {self.backend}."
            raise problem(message, "device")
        for option in ("skip_passes", "lowered_by"):
            if getattr(self, option):
                raise problem(f"'{option}' only applies to a script or a recipe.", option)
        if self.devtools and self.why_no_etdump:
            raise problem(self.why_no_etdump, "devtools")
        for index, override in enumerate(self.overrides):
            if override.use not in self.uses:
                message = (
                    f"'{override.use}' does not apply here. Choose from: {', '.join(self.uses)}."
                )
                raise problem(message, "overrides", index, "use")
            if override.use in (HALF, WEIGHTS, *CALIBRATIONS) and override.ops != EVERY_OPERATOR:
                message = f"'{override.use}' applies to a whole model. Write ops: '*'."
                raise problem(message, "overrides", index)
        return self

    @model_validator(mode="after")
    def _options_suit_the_precision(self) -> Self:
        for precision, options in self.options_by_precision.items():
            for option in options if precision != self.precision else ():
                if getattr(self, option) != type(self).model_fields[option].default:
                    raise problem(f"'{option}' only applies to precision {precision}.", option)
        return self

    @property
    def delegates(self) -> bool:
        return bool(self.partitioner_class)

    @property
    def finer(self) -> dict[str, Finer]:
        """The cheapest first."""
        return {}

    @property
    def finer_ways(self) -> tuple[str, ...]:
        """What an override can give an operator more precision with, the cheapest first."""
        return (*self.finer, FLOAT) if self.is_quantized or self.casts_to else ()

    @property
    def granularities(self) -> dict[str, Finer]:
        """For a backend with the option `per_channel`, the way to give a weight the other."""
        per_channel = getattr(self, "per_channel", None)
        if per_channel is None or not self.is_calibrated:
            return {}
        name, each = ("per_tensor", "") if per_channel else ("per_channel", " for each channel")
        phrase = f"Give the weights of {{}} one scale{each}"
        return {name: Finer({"per_channel": not per_channel}, phrase)}

    @property
    def workarounds(self) -> dict[str, Finer]:
        """Quantizers that avoid its `known_fault`."""
        return {}

    @property
    def other_quantizers(self) -> dict[str, Finer]:
        return self.finer | self.granularities | self.workarounds

    @property
    def layer_ways(self) -> tuple[str, ...]:
        """Those of `LAYER_WAYS` that it has kernels for."""
        return ()

    @property
    def uses(self) -> tuple[str, ...]:
        """All that an override may ask for."""
        has_half = self.is_quantized and FP16 in self.precisions and not self.lowered_by
        return (
            *self.finer_ways,
            *self.granularities,
            *self.workarounds,
            *self.layer_ways,
            *[SMOOTH] * bool(self.layer_ways),
            *CALIBRATIONS * self.is_calibrated,
            *[HALF] * has_half,
            *[WEIGHTS] * self.is_quantized,
            *REWRITES,
        )

    def using(self, way: str) -> Self:
        return self.model_copy(update=self.other_quantizers[way].options)

    def how_to_exclude(self, model: str, handle: int) -> str:
        if self.lowered_by == SCRIPT:
            return "run 'opgap fix' for the lines that keep it on the CPU"
        chosen = {"handles": handle, "models": model}
        text = yaml.safe_dump(chosen, default_flow_style=True, width=math.inf, allow_unicode=True)
        return f"give the target 'rules: {{keep_on_cpu: {text.strip()}}}'"

    def vendor_files(self) -> Sequence[Path]:
        """Outside any package, whose content can change a program."""
        return ()

    def runtime_files(self) -> dict[str, Path]:
        """Those that run a program and do not change it, by the variable that names each."""
        return {}
