"""ExecuTorch's own CPU kernels, with no delegate."""

from opgap.configs.backend_target import BackendTarget
from opgap.configs.precisions import BF16, FP32


class PortableTarget(BackendTarget):
    title = "The portable backend"
    runs_on_arm = True
    precisions = (FP32, BF16)
