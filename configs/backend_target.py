"""What a backend says of its targets, without importing torch."""

import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import yaml
from pydantic import ValidationInfo, model_validator
from typing_extensions import Self

from opgap.configs.overrides import (
    CALIBRATIONS,
    EVERY_OPERATOR,
    FLOAT,
    HALF,
    REWRITES,
    SMOOTH,
    WEIGHTS,
    Finer,
)
from opgap.configs.precisions import FP16
from opgap.configs.rules import Rules
from opgap.configs.schema import (
    choose,
    problem,
)
from opgap.configs.targets import SCRIPT, Target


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
