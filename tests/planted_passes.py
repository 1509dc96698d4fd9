"""The real XNNPACK and Vulkan backends, with one of their own passes made wrong."""

import os

from executorch.exir.dialects._ops import ops

from opgap.tasks.backends.vulkan.target import VulkanTarget
from opgap.tasks.backends.xnnpack.target import XnnpackTarget

MENDED = "PLANTED_PASS_IS_MENDED"


def plant(kind):
    """From now on, the pass takes each ReLU for an absolute value."""
    usual = vars(kind).get("usual_call", kind.call)

    def call(self, module):
        for node in module.graph.nodes:
            if node.target == ops.edge.aten.relu.default and not os.environ.get(MENDED):
                node.target = ops.edge.aten.abs.default
        module.recompile()
        return type(result := usual(self, module))(result.graph_module, True)

    kind.usual_call, kind.call = usual, call


def plant_in_xnnpack():
    from executorch.backends.xnnpack._passes import PReLUReshapePass

    plant(PReLUReshapePass)


def plant_in_vulkan():
    from executorch.backends.vulkan.vulkan_preprocess import FuseViewCopyTransform

    plant(FuseViewCopyTransform)


class WrongXnnpackTarget(XnnpackTarget):
    # So that a repro script has the fault too.
    set_up = plant_in_xnnpack


class WrongVulkanTarget(VulkanTarget):
    set_up = plant_in_vulkan


def with_a_lone_relu():
    import torch
    from torch import nn

    torch.manual_seed(0)
    layers = (
        nn.Conv2d(3, 8, 3),
        nn.BatchNorm2d(8),
        nn.ReLU6(),
        nn.Conv2d(8, 8, 1),
        nn.Tanh(),
        nn.ReLU(),
    )
    return nn.Sequential(*layers, nn.Conv2d(8, 4, 1)).eval(), (torch.randn(1, 3, 8, 8),)
