"""The precisions and options of Arm's three backends."""

from typing import Annotated, Any, ClassVar

from pydantic import model_validator
from typing_extensions import Self

from opgap.configs.backend_target import BackendTarget
from opgap.configs.overrides import Finer
from opgap.configs.precisions import FP32, INT8
from opgap.configs.schema import one_of, problem
from opgap.tasks.backends.vulkan_driver import VulkanDriverTarget

ACCELERATORS = [
    *(f"ethos-u55-{macs}" for macs in (32, 64, 128, 256)),
    *(f"ethos-u65-{macs}" for macs in (256, 512)),
    *(f"ethos-u85-{macs}" for macs in (128, 256, 512, 1024, 2048)),
]
# The sections of the vela.ini that comes with Vela.
SYSTEMS = """
    Ethos_U55_Deep_Embedded Ethos_U55_High_End_Embedded Ethos_U65_Embedded Ethos_U65_Mid_End
    Ethos_U65_High_End Ethos_U65_Client_Server Ethos_U85_SYS_Flash_Low Ethos_U85_SYS_Flash_High
    Ethos_U85_SYS_DRAM_Low Ethos_U85_SYS_DRAM_Mid Ethos_U85_SYS_DRAM_High
""".split()  # noqa: SIM905
MEMORY_MODES = [
    "Sram_Only",
    "Shared_Sram",
    *(f"Dedicated_Sram{size}" for size in ("", "_256KB", "_384KB", "_512KB")),
]
A16W8 = "16a8w"


class ArmTarget(BackendTarget):
    has_dynamic_shapes = False
    options_by_precision: ClassVar = {INT8.name: ("per_channel", "activations")}

    per_channel: bool = True
    activations: Annotated[str, one_of("int8", "int16")] = "int8"

    @property
    def compile_options(self) -> dict[str, Any]:
        """The arguments of its compile spec."""
        is_wide = self.activations == "int16" or any(it.use == A16W8 for it in self.overrides)
        profile = f"INT{'+int16' * is_wide}" if self.is_quantized else "FP"
        return {"tosa_spec": f"TOSA-1.0+{profile}"}

    @property
    def finer(self) -> dict[str, Finer]:
        # A user's own compile spec may not allow 16 bits.
        if not self.is_quantized or self.activations == "int16" or self.lowered_by:
            return {}
        return {A16W8: Finer({"activations": "int16"}, "Give {} 16-bit activations")}


class ReferenceTarget(ArmTarget):
    runs_as_ir = True
    without_etdump = "A TOSA graph runs outside ExecuTorch, so it has no ETDump."


class TosaTarget(ReferenceTarget):
    title = "Arm's TOSA graph"
    adapter = "opgap.tasks.backends.arm.adapter:Tosa"
    precisions = (FP32, INT8)
    partitioner_class = "TOSAPartitioner"
    quantizer_class = "TOSAQuantizer"
    delegate_id = "TOSABackend"
    needs: ClassVar = {"tosa_reference_model": "opgap[tosa]"}
    packages = ("tosa-tools",)


class EthosUTarget(ReferenceTarget):
    title = "Ethos-U's TOSA graph"
    adapter = "opgap.tasks.backends.arm.ethosu:EthosU"
    precisions = (INT8,)
    partitioner_class = "EthosUPartitioner"
    quantizer_class = "EthosUQuantizer"
    delegate_id = "EthosUBackend"
    needs: ClassVar = dict.fromkeys(("ethosu", "tosa_reference_model"), "opgap[ethosu]")
    packages = ("tosa-tools", "ethos-u-vela")

    accelerator: Annotated[str, one_of(*ACCELERATORS)] = "ethos-u55-128"
    system_config: Annotated[str, one_of(*SYSTEMS)] | None = None
    memory_mode: Annotated[str, one_of(*MEMORY_MODES)] | None = None

    @property
    def compile_options(self) -> dict[str, Any]:
        given = self.model_dump(include={"system_config", "memory_mode"}, exclude_none=True)
        return {"target": self.accelerator, **given}

    @model_validator(mode="after")
    def _system_has_the_accelerator(self) -> Self:
        family = f"Ethos_{self.accelerator.split('-')[1].upper()}"
        if self.system_config and not self.system_config.startswith(family):
            fitting = ", ".join(it for it in SYSTEMS if it.startswith(family))
            raise problem(f"for {self.accelerator}, choose from: {fitting}.", "system_config")
        return self


class VgfTarget(VulkanDriverTarget, ArmTarget):
    title = "VGF"
    adapter = "opgap.tasks.backends.arm.vgf:Vgf"
    precisions = (FP32, INT8)
    partitioner_class = "VgfPartitioner"
    quantizer_class = "VgfQuantizer"
    delegate_id = "VgfBackend"
    needs: ClassVar = dict.fromkeys(("model_converter", "tosa_serializer"), "opgap[vgf]")
    packages = ("tosa-tools", "ai_ml_sdk_model_converter", "ai_ml_emulation_layer_for_vulkan")
