"""Vulkan's precisions and options."""

import os
from pathlib import Path
from typing import Self

from pydantic import ValidationInfo, field_validator, model_validator

from opgap.configs.precisions import FP16, FP32
from opgap.configs.schema import ExistingPath, Name, find_path, folder_of, problem
from opgap.configs.targets import BackendTarget
from opgap.tasks.backends.vulkan.drivers import is_path

RUNTIME_VARIABLE = "OPGAP_VULKAN_RUNTIME"


class VulkanTarget(BackendTarget):
    title = "Vulkan"
    adapter = "opgap.tasks.backends.vulkan.adapter:Vulkan"
    precisions = (FP32, FP16)
    partitioner_class = "VulkanPartitioner"
    delegate_id = "VulkanBackend"
    device_options = (*BackendTarget.device_options, "runtime", "driver")

    runtime: ExistingPath | None = None
    driver: Name | None = None

    @field_validator("driver")
    @classmethod
    def _find_manifest(cls, driver: str | None, info: ValidationInfo) -> str | None:
        folder = folder_of(info)
        return str(find_path(driver, folder)) if driver and folder and is_path(driver) else driver

    @model_validator(mode="after")
    def _runners_bring_their_own(self) -> Self:
        for option in ("runtime", "driver"):
            if self.device and getattr(self, option):
                message = f"a runner has its own {option}. Give it variables in the device's 'env'."
                raise problem(message, option)
        return self

    @property
    def computes_in(self) -> str | None:
        return FP16.dtype if self.numerics == FP16 else None

    def runtime_files(self) -> dict[str, Path]:
        library = self.runtime or os.environ.get(RUNTIME_VARIABLE)
        return {RUNTIME_VARIABLE: Path(library).expanduser().absolute()} if library else {}
