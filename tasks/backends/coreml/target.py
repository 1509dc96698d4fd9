"""Core ML's precision and option."""

from typing import Annotated, ClassVar

from opgap.configs.backend_target import BackendTarget
from opgap.configs.precisions import FP16
from opgap.configs.schema import one_of

_RELEASES = "iOS15", "iOS16", "iOS17", "iOS18", "iOS26"


class CoreMlTarget(BackendTarget):
    title = "Core ML"
    adapter = "opgap.tasks.backends.coreml.adapter:CoreMl"
    precisions = (FP16,)
    partitioner_class = "CoreMLPartitioner"
    delegate_id = "CoreMLBackend"
    needs: ClassVar = {"coremltools": "opgap[coreml]"}
    packages = ("coremltools",)
    narrows_to_fp16 = True

    deployment_target: Annotated[str, one_of(*_RELEASES)] | None = None
