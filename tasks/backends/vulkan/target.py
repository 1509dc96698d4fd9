"""Vulkan's precisions and options."""

import os
from pathlib import Path

from opgap.configs.precisions import FP16, FP32
from opgap.configs.schema import ExistingPath
from opgap.tasks.backends.vulkan_driver import VulkanDriverTarget

RUNTIME_VARIABLE = "OPGAP_VULKAN_RUNTIME"


class VulkanTarget(VulkanDriverTarget):
    title = "Vulkan"
    adapter = "opgap.tasks.backends.vulkan.adapter:Vulkan"
    precisions = (FP32, FP16)
    partitioner_class = "VulkanPartitioner"
    delegate_id = "VulkanBackend"
    device_options = (*VulkanDriverTarget.device_options, "runtime")
    narrows_to_fp16 = True
    passes_run_in_torch = True

    runtime: ExistingPath | None = None

    def runtime_files(self) -> dict[str, Path]:
        library = self.runtime or os.environ.get(RUNTIME_VARIABLE)
        return {RUNTIME_VARIABLE: Path(library).expanduser().absolute()} if library else {}
