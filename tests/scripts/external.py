"""Keeps its weights in a .ptd file."""

import torch
from executorch.exir import ExecutorchBackendConfig, to_edge

torch.manual_seed(0)
program = torch.export.export(torch.nn.Linear(8, 4).eval(), (torch.randn(2, 8),))
to_edge(program).to_executorch(ExecutorchBackendConfig(external_constants=True))
