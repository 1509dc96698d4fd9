"""Uses ExecuTorch's own kernel for attention."""

import torch
from executorch.exir import to_edge
from executorch.extension.llm.custom_ops import custom_ops  # noqa: F401


class Attention(torch.nn.Module):
    def forward(self, query, key, value):
        return torch.ops.llama.custom_sdpa(query, key, value, 0, None, 0.0, True)


torch.manual_seed(0)
to_edge(torch.export.export(Attention(), (*torch.randn(3, 1, 5, 2, 8).unbind(),))).to_executorch()
