"""The backends, with the precisions and options of each."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import ValidationInfo, model_validator

from opgap.configs import qnn_sdk
from opgap.configs.rules import Rules
from opgap.configs.schema import Decibels, Name, Section, choose, folder_of, one_of, problem

DEFAULT_LIMITS_DB = {"fp32": 60.0, "fp16": 30.0, "int8": 20.0, "8a8w": 20.0, "16a8w": 20.0}
IMPORTED = "etdump"
UNSUPPORTED_BACKENDS = ("vulkan",)


Capture = Literal["taps", "dump"]


class Target(Section):
    """A backend at one precision. Each backend's subclass adds its options."""

    adapter: ClassVar[str]
    """Where the adapter lives, as text: importing it imports torch."""
    precisions: ClassVar[tuple[str, ...]]
    partitioner_class: ClassVar[str] = ""
    packages: ClassVar[tuple[str, ...]] = ()
    """The vendor's own, whose versions can change a result."""
    computes_in_half: ClassVar[bool] = False
    """Its delegate takes float32 tensors, and works on them in fp16."""

    name: Name
    backend: str
    precision: str
    min_sqnr_db: Decibels | None = None
    initialize_buffers: bool = False
    rules: Rules = Rules()
    devtools: bool = False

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

    @property
    def delegates(self) -> bool:
        return bool(self.partitioner_class)

    @property
    def is_quantized(self) -> bool:
        return not self.precision.startswith("fp")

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
        options = self.model_dump(
            mode="json", exclude={"name", "min_sqnr_db", "devtools", "capture"}
        )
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
    computes_in_half = True

    soc: Annotated[str, one_of(*qnn_sdk.SOCS)] = "SM8650"
    per_channel: bool = True
    capture: Annotated[Literal["auto", "taps", "dump"], one_of("auto", "taps", "dump")] = "auto"

    @property
    def captures(self) -> tuple[Capture, ...]:
        return ("taps", "dump") if self.capture == "auto" else (self.capture,)

    def vendor_files(self) -> Sequence[Path]:
        root = os.environ.get("QNN_SDK_ROOT")
        return [Path(root, qnn_sdk.LIBRARY_FOLDER, qnn_sdk.LIBRARIES[0])] if root else []


class ImportedTarget(Target):
    """What a user captured elsewhere. It is `opgap import`'s, and no sweep file names it."""

    adapter = "opgap.tasks.backends.imported:Imported"
    precisions = ("fp32", "fp16")
    computes_in_half = True

    etrecord: Path
    etdump: Path
    debug_buffer: Path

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

    soc: Annotated[Literal["imxrt700"], one_of("imxrt700")] = "imxrt700"

    @model_validator(mode="after")
    def _has_no_etdump(self) -> Self:
        if self.devtools:
            raise problem("NXP's IR runs outside ExecuTorch, so it has no ETDump.", "devtools")
        return self


BACKENDS: dict[str, type[Target]] = {
    "portable": PortableTarget,
    "xnnpack": XnnpackTarget,
    "qnn": QnnTarget,
    "nxp": NxpTarget,
}
TARGET_NAMES = tuple(
    f"{backend}-{precision}" for backend, kind in BACKENDS.items() for precision in kind.precisions
)


def parse_target(value: Any, info: ValidationInfo) -> Target:
    """A target from its name, or from a mapping with its options."""
    if isinstance(value, Target):
        return value
    if isinstance(value, str):
        _refuse_unsupported(value.partition("-")[0])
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
    _refuse_unsupported(str(written), "backend")
    kind = BACKENDS[choose(written, BACKENDS, "backend", "backend")]
    return kind.model_validate(value, context=info.context)


def _refuse_unsupported(backend: str, *at: str) -> None:
    if backend.lower() in UNSUPPORTED_BACKENDS:
        choices = ", ".join(TARGET_NAMES)
        raise problem(f"this release has no {backend} backend. Choose from: {choices}.", *at)
