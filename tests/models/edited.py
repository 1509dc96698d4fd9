"""A model file that changes from night to night."""

HOSTILE_NAME = "<script>|*x*"


def model_code(layer):
    return f"""\
import torch
from torch import nn
def build():
    model = nn.Sequential(
        nn.Conv2d(3, 4, 3),
        {layer}
        nn.Conv2d(4, 4, 1),
        nn.Tanh(),
        nn.Conv2d(4, 4, 1),
    )
    return model.eval(), torch.randn(1, 3, 11, 11)
"""
