"""Vulkan's precisions and options."""

import os
from pathlib import Path

from opgap.configs.precisions import FP16, FP32
from opgap.configs.schema import ExistingPath
from opgap.tasks.backends.driven import DrivenTarget

RUNTIME_VARIABLE = "OPGAP_VULKAN_RUNTIME"


class VulkanTarget(DrivenTarget):
    title = "Vulkan"
    adapter = "opgap.tasks.backends.vulkan.adapter:Vulkan"
    precisions = (FP32, FP16)
    partitioner_class = "VulkanPartitioner"
    delegate_id = "VulkanBackend"
    device_options = (*DrivenTarget.device_options, "runtime")

    runtime: ExistingPath | None = None

    @property
    def computes_in(self) -> str | None:
        return FP16.dtype if self.numerics == FP16 else None

    def runtime_files(self) -> dict[str, Path]:
        library = self.runtime or os.environ.get(RUNTIME_VARIABLE)
        return {RUNTIME_VARIABLE: Path(library).expanduser().absolute()} if library else {}
