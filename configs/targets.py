"""Targets: what a model is checked on."""

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, ValidationInfo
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
