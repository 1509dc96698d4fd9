"""ExecuTorch's own CPU kernels, with no delegate."""

from opgap.tasks.backends.base import Backend


class Portable(Backend):
    title = "The portable backend"
