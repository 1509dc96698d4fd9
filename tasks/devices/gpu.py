"""Asks the Vulkan loader which GPU ExecuTorch will use, and with which driver."""

import ctypes
import os
import sys
from dataclasses import dataclass
from typing import Any

from opgap.configs.errors import Unavailable

LOADER = "libvulkan.1.dylib" if sys.platform == "darwin" else "libvulkan.so.1"
_APPLICATION_INFO, _INSTANCE_CREATE_INFO = 0, 1
_PROPERTIES_2, _DRIVER_PROPERTIES = 1000059001, 1000196000
_VERSION_1_1 = (1 << 22) | (1 << 12)
# By VkPhysicalDeviceType: ExecuTorch takes a discrete GPU, then an integrated, a virtual, the CPU.
_PREFERENCE = {2: 0, 1: 1, 3: 2, 4: 3}
_INSTALL = "Install a Vulkan driver. Debian's mesa-vulkan-drivers has lavapipe, which needs no GPU."

_Text = ctypes.c_char * 256
_CHAINED: list[Any] = [("type", ctypes.c_int), ("next", ctypes.c_void_p)]


class _ApplicationInfo(ctypes.Structure):
    _fields_ = (
        *_CHAINED,
        ("name", ctypes.c_char_p),
        ("version", ctypes.c_uint32),
        ("engine", ctypes.c_char_p),
        ("engine_version", ctypes.c_uint32),
        ("api_version", ctypes.c_uint32),
    )


class _InstanceInfo(ctypes.Structure):
    _fields_ = (
        *_CHAINED,
        ("flags", ctypes.c_uint32),
        ("application", ctypes.POINTER(_ApplicationInfo)),
        ("no_layers_or_extensions", ctypes.c_void_p * 4),
    )


class _DriverProperties(ctypes.Structure):
    _fields_ = (*_CHAINED, ("id", ctypes.c_int), ("name", _Text), ("info", _Text), ("rest", _Text))


class _Properties(ctypes.Structure):
    _fields_ = (
        *_CHAINED,
        ("api_version", ctypes.c_uint32),
        ("driver_version", ctypes.c_uint32),
        ("vendor_and_device", ctypes.c_uint32 * 2),
        ("kind", ctypes.c_int),
        ("name", _Text),
        ("limits", _Text * 8),
    )


@dataclass(frozen=True)
class Gpu:
    name: str
    driver: str
    kind: int

    def __str__(self) -> str:
        return f"{self.name}, driver {self.driver}"


def find_gpu() -> Gpu:
    try:
        loader = ctypes.CDLL(LOADER)
    except OSError:
        raise Unavailable(f"This machine has no Vulkan loader. {_INSTALL}") from None
    application = _ApplicationInfo(type=_APPLICATION_INFO, api_version=_VERSION_1_1)
    info = _InstanceInfo(type=_INSTANCE_CREATE_INFO, application=ctypes.pointer(application))
    instance, count = ctypes.c_void_p(), ctypes.c_uint32(64)
    handles = (ctypes.c_void_p * count.value)()
    if loader.vkCreateInstance(ctypes.byref(info), None, ctypes.byref(instance)):
        raise Unavailable(f"No Vulkan driver could be loaded. {_INSTALL}")
    try:
        failed = loader.vkEnumeratePhysicalDevices(instance, ctypes.byref(count), handles) < 0
        gpus = [] if failed else [_describe(loader, handle) for handle in handles[: count.value]]
    finally:
        loader.vkDestroyInstance(instance, None)
    if not gpus:
        raise Unavailable(f"The Vulkan driver finds no device here. {_INSTALL}")
    chosen = os.environ.get("ETVK_DEVICE_INDEX", "")
    if chosen.isdigit() and int(chosen) < len(gpus):
        return gpus[int(chosen)]
    return min(gpus, key=lambda gpu: _PREFERENCE.get(gpu.kind, len(_PREFERENCE)))


def _describe(loader: ctypes.CDLL, handle: int | None) -> Gpu:
    driver = _DriverProperties(type=_DRIVER_PROPERTIES)
    device = _Properties(type=_PROPERTIES_2, next=ctypes.addressof(driver))
    loader.vkGetPhysicalDeviceProperties2(ctypes.c_void_p(handle), ctypes.byref(device))
    named = f"{driver.name.decode()} {driver.info.decode()}".strip()
    return Gpu(device.name.decode(), named or f"version {device.driver_version}", device.kind)
