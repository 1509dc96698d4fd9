"""The host's runtime, with a Vulkan delegate library loaded into it."""

import ctypes

from opgap.configs.errors import USE_A_DEVICE, Unavailable
from opgap.tasks.backends.vulkan.target import RUNTIME_VARIABLE, VulkanTarget
from opgap.tasks.devices.drivers import use_driver
from opgap.tasks.devices.gpu import find_gpu
from opgap.tasks.devices.host import Host, has_backend


def vulkan_host(target: VulkanTarget) -> Host:
    use_driver(target.driver_manifests())
    _load_delegate(target)
    gpu = find_gpu()
    return Host(f"Vulkan on {gpu}", driver=gpu.driver)


def _load_delegate(target: VulkanTarget) -> None:
    library = target.runtime_files().get(RUNTIME_VARIABLE)
    if has_backend(target.delegate_id):
        return
    if library is None:
        raise Unavailable(
            "ExecuTorch's wheel has no Vulkan runtime. Build its Vulkan backend as a shared"
            f" library, and name that in {RUNTIME_VARIABLE}. Or else: {USE_A_DEVICE}"
        )
    try:
        ctypes.CDLL(str(library))
    except OSError as error:
        raise Unavailable(
            f"The Vulkan runtime does not load: {error}. Name a shared library that was built"
            " against this ExecuTorch wheel."
        ) from None
    if not has_backend(target.delegate_id):
        raise Unavailable(
            f"{library} loads, but registers no {target.delegate_id}. Link the whole backend into"
            " it, against the wheel's libexecutorch.so."
        )
