"""Core ML's precision and option."""

from collections.abc import Mapping
from typing import Annotated, ClassVar

from opgap.configs.precisions import FP16
from opgap.configs.schema import one_of
from opgap.configs.targets import BackendTarget

_RELEASES = "iOS15", "iOS16", "iOS17", "iOS18", "iOS26"


class CoreMlTarget(BackendTarget):
    title = "Core ML"
    adapter = "opgap.tasks.backends.coreml.adapter:CoreMl"
    precisions = (FP16,)
    partitioner_class = "CoreMLPartitioner"
    delegate_id = "CoreMLBackend"
    needs: ClassVar[Mapping[str, str]] = {"coremltools": "opgap[coreml]"}
    packages = ("coremltools",)

    deployment_target: Annotated[str, one_of(*_RELEASES)] | None = None

    @property
    def computes_in(self) -> str | None:
        return FP16.dtype if self.numerics == FP16 else None
