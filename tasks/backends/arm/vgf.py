"""VGF: the wheel's runtime runs it, through Arm's emulation layer on any Vulkan driver."""

import ctypes
import importlib.util
import os
from collections.abc import Callable
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any

from opgap.artifacts.report.schema import RanOn
from opgap.configs.errors import Unavailable
from opgap.tasks.backends.arm.adapter import Arm
from opgap.tasks.backends.arm.targets import VgfTarget
from opgap.tasks.backends.lowering import Step, load
from opgap.tasks.devices.base import Device
from opgap.tasks.devices.drivers import find_manifests, use_driver
from opgap.tasks.devices.gpu import find_gpu
from opgap.tasks.devices.host import Host, require_backend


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

    def script_loader(self) -> Step:
        driver = self.target.driver
        return partial(load_on_emulator, driver=driver and find_manifests(driver))

    def device(self) -> Device:
        return _Emulator(self.target)


class _Emulator(Host):
    ran_on: RanOn = "emulator"

    def __init__(self, target: VgfTarget) -> None:
        require_backend(target.delegate_id, "Give the target a 'device' whose runner has it.")
        use_driver(target.driver and find_manifests(target.driver))
        self._gpu = find_gpu()
        self.driver = self._gpu.driver
        try:
            load_emulation_layer()
        except (ImportError, OSError) as error:
            raise Unavailable(str(error)) from None

    def describe(self) -> str:
        version = metadata.version("ai_ml_emulation_layer_for_vulkan")
        return (
            f"Arm's emulation layer {version} on {self._gpu.name}, driver {self.driver},"
            f" {super().describe()}"
        )
