"""The least that tells whether the models of `comparison.yaml` have changed: it exports them."""

import gc
import os

if __name__ == "__main__":
    gc.disable()
    import timm
    import torch
    import transformers

    resnet = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    torch.export.export(resnet, (torch.randn(1, 3, 224, 224),))
    minilm = transformers.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    tokens = torch.ones(1, 16, dtype=torch.long)
    torch.export.export(minilm.eval(), (tokens, torch.ones_like(tokens)))
    os._exit(0)
