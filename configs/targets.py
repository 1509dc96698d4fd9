"""The backends, with the precisions and options of each."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, ValidationInfo, field_validator, model_validator

from opgap.configs import qnn_sdk, vulkan_drivers
from opgap.configs.devices import RunnerDevice
from opgap.configs.overrides import FINER, FLOAT, REWRITES, Override
from opgap.configs.rules import Rules, for_model
from opgap.configs.schema import (
    Decibels,
    ExistingPath,
    Megabytes,
    Name,
    Section,
    as_list,
    choose,
    find_path,
    folder_of,
    one_of,
    problem,
)

DEFAULT_LIMITS_DB = {"fp32": 60.0, "fp16": 30.0, "int8": 20.0, "8a8w": 20.0, "16a8w": 20.0}
IMPORTED = "etdump"
VULKAN_RUNTIME_VARIABLE = "OPGAP_VULKAN_RUNTIME"


Capture = Literal["taps", "dump"]


class Target(Section):
    """A backend at one precision. Each backend's subclass adds its options."""

    adapter: ClassVar[str]
    """Where the adapter lives, as text: importing it imports torch."""
    precisions: ClassVar[tuple[str, ...]]
    partitioner_class: ClassVar[str] = ""
    packages: ClassVar[tuple[str, ...]] = ()
    """The vendor's own, whose versions can change a result."""
    has_dynamic_shapes: ClassVar[bool] = True
    float_needs_cpu: ClassVar[bool] = False
    """Its delegate would take a float operator of a quantized model, and narrow it."""
    run_time_options: ClassVar[frozenset[str]] = frozenset(
        (
            "name",
            "min_sqnr_db",
            "tap_memory_mb",
            "devtools",
            "capture",
            "device",
            "runtime",
            "driver",
        )
    )
    """Those that do not change the program."""

    name: Name
    backend: str
    precision: str
    min_sqnr_db: Decibels | None = None
    tap_memory_mb: Megabytes | None = None
    initialize_buffers: bool = False
    rules: Rules = Rules()
    overrides: Annotated[tuple[Override, ...], BeforeValidator(as_list)] = ()
    devtools: bool = False
    device: RunnerDevice | None = None

    @classmethod
    def complete(cls, data: dict[str, Any], info: ValidationInfo) -> dict[str, Any]:
        backend = data["backend"].lower()
        written = data.get("precision", cls.precisions[0])
        precision = choose(written, cls.precisions, f"{backend} precision", "precision")
        return {
            "name": f"{backend}-{precision}",
            **data,
            "backend": backend,
            "precision": precision,
        }

    @model_validator(mode="after")
    def _rules_need_a_delegate(self) -> Self:
        if self.rules != Rules() and not self.delegates:
            raise problem(f"{self.backend} has no delegate, so 'rules' do not apply.", "rules")
        return self

    @model_validator(mode="after")
    def _runners_cannot_dump(self) -> Self:
        if self.device and (self.devtools or "taps" not in self.captures):
            message = "a runner returns no dump. For one from a device, use 'opgap import'."
            raise problem(message, "device")
        return self

    @model_validator(mode="after")
    def _overrides_apply(self) -> Self:
        for index, override in enumerate(self.overrides):
            if override.use not in (allowed := (*self.finer_ways, *REWRITES)):
                message = (
                    f"'{override.use}' does not apply here. Choose from: {', '.join(allowed)}."
                )
                raise problem(message, "overrides", index, "use")
        return self

    @property
    def finer_ways(self) -> tuple[str, ...]:
        """What an override can give an operator more precision with, the cheapest first."""
        return (FLOAT,) if self.is_quantized or self.casts_to_half else ()

    @property
    def runtime_library(self) -> Path | None:
        """A delegate's, which the wheel lacks."""
        return None

    def using(self, way: str) -> Self:
        return self.model_copy(update=FINER[way])

    def for_model(self, name: str) -> Self:
        rules = self.rules.model_copy(
            update={"keep_on_cpu": for_model(self.rules.keep_on_cpu, name)}
        )
        return self.model_copy(
            update={"rules": rules, "overrides": for_model(self.overrides, name)}
        )

    def as_stock(self) -> Self:
        """The backend's own steps, on this machine."""
        return self.model_copy(update={"rules": Rules(), "overrides": (), "device": None})

    @property
    def delegates(self) -> bool:
        return bool(self.partitioner_class)

    @property
    def is_quantized(self) -> bool:
        return not self.precision.startswith("fp")

    @property
    def computes_in_half(self) -> bool:
        """Its delegate takes float32 tensors, and works on them in fp16."""
        return False

    @property
    def casts_to_half(self) -> bool:
        return self.precision == "fp16" and not self.computes_in_half

    @property
    def captures(self) -> tuple[Capture, ...]:
        """The ways in which its intermediate tensors may be read."""
        return ("taps",)

    def vendor_files(self) -> Sequence[Path]:
        """Outside any package, whose content can change a result."""
        return ()

    def lowering_options(self) -> dict[str, Any]:
        """Everything about the target that can change its program."""
        options = self.model_dump(mode="json", exclude=set(self.run_time_options))
        options["overrides"] = [
            it.model_dump(mode="json", exclude_defaults=True) for it in self.overrides
        ]
        options.update({"returns_only_tensors": True} if self.device else {})
        return {**options, "rules": self.rules.model_dump(mode="json", exclude_defaults=True)}


class PortableTarget(Target):
    adapter = "opgap.tasks.backends.portable:Portable"
    precisions = ("fp32",)


class XnnpackTarget(Target):
    adapter = "opgap.tasks.backends.xnnpack:Xnnpack"
    precisions = ("fp32", "fp16", "int8")
    partitioner_class = "XnnpackPartitioner"

    per_channel: bool = True
    activations: Annotated[Literal["static", "dynamic"], one_of("static", "dynamic")] = "static"

    @property
    def finer_ways(self) -> tuple[str, ...]:
        is_static = self.is_quantized and self.activations == "static"
        return ("dynamic", FLOAT) if is_static else super().finer_ways

    @model_validator(mode="after")
    def _quantization_options_need_int8(self) -> Self:
        for option in ("per_channel", "activations"):
            changed = getattr(self, option) != XnnpackTarget.model_fields[option].default
            if changed and not self.is_quantized:
                raise problem(f"'{option}' only applies to precision int8.", option)
        return self


class QnnTarget(Target):
    adapter = "opgap.tasks.backends.qnn.adapter:Qnn"
    precisions = ("fp16", "8a8w", "16a8w")
    partitioner_class = "QnnPartitioner"
    packages = ("onnxruntime-qnn",)
    float_needs_cpu = True
    has_dynamic_shapes = False

    soc: Annotated[str, one_of(*qnn_sdk.SOCS)] = "SM8650"
    per_channel: bool = True
    capture: Annotated[Literal["auto", "taps", "dump"], one_of("auto", "taps", "dump")] = "auto"

    @property
    def computes_in_half(self) -> bool:
        return True

    @property
    def captures(self) -> tuple[Capture, ...]:
        if self.capture != "auto":
            return (self.capture,)
        return ("taps",) if self.device else ("taps", "dump")

    @property
    def finer_ways(self) -> tuple[str, ...]:
        return ("16a8w", FLOAT) if self.precision == "8a8w" else super().finer_ways

    def vendor_files(self) -> Sequence[Path]:
        root = os.environ.get("QNN_SDK_ROOT")
        return [Path(root, qnn_sdk.LIBRARY_FOLDER, qnn_sdk.LIBRARIES[0])] if root else []


class ImportedTarget(Target):
    """What a user captured elsewhere. It is `opgap import`'s, and no sweep file names it."""

    adapter = "opgap.tasks.backends.imported:Imported"
    precisions = ("fp32", "fp16")

    etrecord: Path
    etdump: Path
    debug_buffer: Path

    @property
    def computes_in_half(self) -> bool:
        return self.precision == "fp16"

    @property
    def captures(self) -> tuple[Capture, ...]:
        return ("dump",)

    def vendor_files(self) -> Sequence[Path]:
        return [self.etrecord]


class NxpTarget(Target):
    adapter = "opgap.tasks.backends.nxp.adapter:Neutron"
    precisions = ("int8",)
    partitioner_class = "NeutronPartitioner"
    packages = ("eiq-neutron-sdk", "ai-edge-litert")
    has_dynamic_shapes = False

    soc: Annotated[Literal["imxrt700"], one_of("imxrt700")] = "imxrt700"

    @model_validator(mode="after")
    def _has_no_etdump(self) -> Self:
        if self.devtools:
            raise problem("NXP's IR runs outside ExecuTorch, so it has no ETDump.", "devtools")
        return self


class VulkanTarget(Target):
    adapter = "opgap.tasks.backends.vulkan.adapter:Vulkan"
    precisions = ("fp32", "fp16")
    partitioner_class = "VulkanPartitioner"

    runtime: ExistingPath | None = None
    driver: Name | None = None

    @field_validator("driver")
    @classmethod
    def _find_manifest(cls, driver: str | None, info: ValidationInfo) -> str | None:
        folder = folder_of(info)
        is_path = driver is not None and vulkan_drivers.is_path(driver)
        return str(find_path(driver, folder)) if driver and folder and is_path else driver

    @model_validator(mode="after")
    def _runners_bring_their_own(self) -> Self:
        for option in ("runtime", "driver"):
            if self.device and getattr(self, option):
                message = f"a runner has its own {option}. Give it variables in the device's 'env'."
                raise problem(message, option)
        return self

    @property
    def computes_in_half(self) -> bool:
        return self.precision == "fp16"

    @property
    def runtime_library(self) -> Path | None:
        named = os.environ.get(VULKAN_RUNTIME_VARIABLE)
        return self.runtime or (Path(named).expanduser().absolute() if named else None)


BACKENDS: dict[str, type[Target]] = {
    "portable": PortableTarget,
    "xnnpack": XnnpackTarget,
    "qnn": QnnTarget,
    "nxp": NxpTarget,
    "vulkan": VulkanTarget,
}
TARGET_NAMES = tuple(
    f"{backend}-{precision}" for backend, kind in BACKENDS.items() for precision in kind.precisions
)


def parse_target(value: Any, info: ValidationInfo) -> Target:
    """A target from its name, or from a mapping with its options."""
    if isinstance(value, Target):
        return value
    if isinstance(value, str):
        backend, precision = choose(value, TARGET_NAMES, "target").split("-")
        value = {"backend": backend, "precision": precision}
    if not isinstance(value, dict):
        raise problem("a target is a name such as xnnpack-fp32, or a mapping with 'backend'.")
    written = next((item for key, item in value.items() if key.lower() == "backend"), None)
    if written is None:
        known = {field for kind in BACKENDS.values() for field in kind.model_fields}
        for key in value:
            choose(key, sorted(known), "field", key)
        raise problem(f"'backend' is missing. Choose from: {', '.join(BACKENDS)}.")
    if written == IMPORTED and folder_of(info) is None:
        return ImportedTarget.model_validate(value)
    kind = BACKENDS[choose(written, BACKENDS, "backend", "backend")]
    return kind.model_validate(value, context=info.context)
