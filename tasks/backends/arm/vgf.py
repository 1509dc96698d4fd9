"""VGF: the wheel's runtime runs it, through Arm's emulation layer on any Vulkan driver."""

import ctypes
import importlib.util
import os
import re
import struct
from collections.abc import Callable, Iterator
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any

from opgap.configs.errors import Unavailable
from opgap.configs.precisions import BF16, FP16, FP32, INT8, Precision, lowest
from opgap.tasks.backends.arm.adapter import Arm
from opgap.tasks.backends.arm.targets import VgfTarget
from opgap.tasks.backends.lowering import Step, load
from opgap.tasks.devices.base import Device
from opgap.tasks.devices.contents import delegate_data
from opgap.tasks.devices.drivers import use_driver
from opgap.tasks.devices.gpu import find_gpu
from opgap.tasks.devices.host import Host, require_backend

# Its magic number, version 1.x, generator, bound and a reserved word.
_SPIRV_HEADER = rb"\x03\x02\x23\x07\x00.\x01\x00.{8}\x00{4}"
_EXTENDED_INSTRUCTION, _FLOAT_TYPE, _GRAPH_END = 12, 22, 4186
# TOSA's operator that ends each quantized layer.
_RESCALE = 65


def load_emulation_layer() -> None:
    package = importlib.util.find_spec("emulation_layer")
    if not (package and package.origin):
        raise ImportError("Arm's emulation layer is missing. Run: pip install 'opgap[vgf]'")
    folder = Path(package.origin).parent / "deploy"
    os.environ["VK_LAYER_PATH"] = str(folder / "share/vulkan/explicit_layer.d")
    os.environ["VK_INSTANCE_LAYERS"] = "VK_LAYER_ML_Graph_Emulation:VK_LAYER_ML_Tensor_Emulation"
    # Its manifests name them without a folder, which then finds the loaded ones.
    for library in sorted(folder.glob("lib/libVkLayer_*")):
        ctypes.CDLL(str(library))


def load_on_emulator(edge: Any, write_program: Callable[[], Path], driver: str | None) -> Any:
    program = write_program()
    use_driver(driver)
    load_emulation_layer()
    return load(edge, lambda: program)


class Vgf(Arm):
    script_needs = "ExecuTorch's extra vgf and a Vulkan driver"
    compile_spec_class = "vgf:VgfCompileSpec"
    target: VgfTarget

    @staticmethod
    def precision_in(program: bytes, compile_specs: dict[str, bytes]) -> Precision:
        """Its usual profile has both floats and integers, so the graph has to tell."""
        found = {FP32, Arm.precision_in(program, compile_specs)}
        for data in delegate_data(program, VgfTarget.delegate_id):
            for opcode, operands in _instructions(data):
                if opcode == _EXTENDED_INSTRUCTION and operands[3:4] == (_RESCALE,):
                    found.add(INT8)
                elif opcode == _FLOAT_TYPE and operands[1:2] == (16,):
                    # Only bfloat16 names its encoding.
                    found.add(BF16 if operands[2:] else FP16)
        return lowest(found)

    def script_loader(self) -> Step:
        return partial(load_on_emulator, driver=self.target.driver_manifests())

    def device(self) -> Device:
        require_backend(self.target.delegate_id)
        use_driver(self.target.driver_manifests())
        gpu = find_gpu()
        try:
            load_emulation_layer()
        except (ImportError, OSError) as error:
            raise Unavailable(str(error)) from None
        version = metadata.version("ai_ml_emulation_layer_for_vulkan")
        return Host(f"Arm's emulation layer {version} on {gpu}", "emulator", gpu.driver)


def _instructions(data: bytes) -> Iterator[tuple[int, tuple[int, ...]]]:
    """Of the SPIR-V graphs in a VGF file."""
    for module in re.finditer(_SPIRV_HEADER, data, re.DOTALL):
        at, opcode = module.end(), None
        while opcode != _GRAPH_END and at + 4 <= len(data):
            opcode, length = struct.unpack_from("<HH", data, at)
            if not length or at + 4 * length > len(data):
                break
            yield opcode, struct.unpack_from(f"<{length - 1}I", data, at + 4)
            at += 4 * length
