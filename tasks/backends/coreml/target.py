"""Core ML's precision."""

from collections.abc import Mapping
from typing import ClassVar

from opgap.configs.precisions import FP16
from opgap.configs.targets import BackendTarget


class CoreMlTarget(BackendTarget):
    title = "Core ML"
    adapter = "opgap.tasks.backends.coreml.adapter:CoreMl"
    precisions = (FP16,)
    partitioner_class = "CoreMLPartitioner"
    delegate_id = "CoreMLBackend"
    needs: ClassVar[Mapping[str, str]] = {"coremltools": "opgap[coreml]"}
    packages = ("coremltools",)

    @property
    def computes_in(self) -> str | None:
        return FP16.dtype if self.numerics == FP16 else None
