"""What a backend's own package builds on. docs/plugins.md explains it. It imports no torch."""

from opgap.configs.backend_target import BackendTarget
from opgap.configs.errors import Unavailable
from opgap.configs.precisions import FP16, FP32, INT8, Precision
from opgap.tasks.backends.base import Backend
from opgap.tasks.backends.lowering import Lowering
from opgap.tasks.devices.base import Device, Execution, Session

__all__ = [
    "FP16",
    "FP32",
    "INT8",
    "Backend",
    "BackendTarget",
    "Device",
    "Execution",
    "Lowering",
    "Precision",
    "Session",
    "Unavailable",
]
