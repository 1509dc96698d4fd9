"""Models that are already quantized or narrowed, or that need more than the stock lowering."""

import torch
import torch.nn.functional as F
from torch import nn

from tests.models.cases import Apply, seeded


def _layers():
    return nn.Sequential(nn.Linear(64, 32), nn.Tanh(), nn.Linear(32, 32))


def to_four_bits(model):
    from torchao.quantization import Int8DynamicActivationIntxWeightConfig, PerGroup, quantize_

    quantize_(model, Int8DynamicActivationIntxWeightConfig(torch.int4, PerGroup(32)))
    return model


@seeded
def four_bit_linears():
    return to_four_bits(_layers()), (torch.randn(3, 64),)


@seeded
def four_bit_embedding():
    from torchao.quantization import IntxWeightOnlyConfig, PerGroup, quantize_

    model = nn.Sequential(nn.Embedding(20, 32), nn.Linear(32, 4))
    config = IntxWeightOnlyConfig(torch.int4, PerGroup(32))
    quantize_(model, config, lambda layer, _: isinstance(layer, nn.Embedding))
    return model, (torch.tensor([[1, 7, 19]]),)


def trained_with_fake_quantization():
    from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xnnpack
    from torchao.quantization.pt2e.quantize_pt2e import prepare_qat_pt2e

    torch.manual_seed(0)
    model, inputs = nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4)), (torch.randn(2, 2, 6, 6),)
    config = xnnpack.get_symmetric_quantization_config(is_qat=True)
    quantizer = xnnpack.XNNPACKQuantizer().set_global(config)
    prepared = prepare_qat_pt2e(torch.export.export(model, inputs).module(), quantizer)
    prepared(*inputs)
    return prepared, inputs


@seeded
def in_bf16():
    return _layers().bfloat16(), (torch.randn(3, 64).bfloat16(),)


@seeded
def with_llm_attention():
    from executorch.extension.llm.custom_ops import custom_ops  # noqa: F401

    attend = Apply(lambda x: torch.ops.llama.custom_sdpa(x, x * 2, x + 1, 0, None, 0.0, True))
    return nn.Sequential(nn.Linear(8, 8), attend), (torch.randn(1, 5, 2, 8),)


@seeded
def with_nms():
    import torchvision

    def best(boxes):
        corners = torch.cat([boxes[:, :2], boxes[:, :2] + F.softplus(boxes[:, 2:4])], 1)
        return torchvision.ops.nms(corners, boxes[:, 4].contiguous(), 0.5)

    return Apply(best), (torch.randn(6, 5),)


@seeded
def spectrum():
    return nn.Sequential(Apply(lambda x: torch.fft.rfft(x).abs()), nn.Linear(9, 2)), (
        torch.randn(2, 16),
    )
