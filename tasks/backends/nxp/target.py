"""Neutron's precision and options."""

from typing import Annotated

from opgap.configs.backend_target import BackendTarget
from opgap.configs.precisions import INT8
from opgap.configs.schema import one_of
from opgap.tasks.compat.nxp_sdk import describe_target_without_sdk


class NxpTarget(BackendTarget):
    title = "NXP's IR"
    cpu_title = "An edge pass of NXP's, or else {},"
    adapter = "opgap.tasks.backends.nxp.adapter:Neutron"
    set_up = describe_target_without_sdk
    precisions = (INT8,)
    partitioner_class = "NeutronPartitioner"
    delegate_id = "NeutronBackend"
    packages = ("eiq-neutron-sdk", "ai-edge-litert")
    has_dynamic_shapes = False
    runs_as_ir = True
    without_etdump = "NXP's IR runs outside ExecuTorch, so it has no ETDump."

    soc: Annotated[str, one_of("imxrt700")] = "imxrt700"

    @property
    def how_to_keep_in_float(self) -> str:
        return (
            "Calibrate on more typical samples, bring the values into the range that"
            " NeutronQuantizer fixes for this operator, or write it with other operators."
        )

    def how_to_exclude(self, model: str, handle: int) -> str:
        return f"{super().how_to_exclude(model, handle)}, unless one of NXP's passes is at fault"
