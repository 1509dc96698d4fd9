"""Makes one program of each kind that needs something of its own from opgap, in this order."""

import torch
from executorch.backends.transforms.addmm_mm_to_linear import AddmmToLinearTransform
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.backends.xnnpack.quantizer import xnnpack_quantizer
from executorch.backends.xnnpack.xnnpack_preprocess import XnnpackBackend
from executorch.exir import EdgeCompileConfig, ExecutorchBackendConfig, to_edge
from executorch.exir import to_edge_transform_and_lower as lower
from executorch.exir.backend.backend_api import to_backend
from executorch.exir.passes.quantize_io_pass import QuantizeInputs, QuantizeOutputs
from torch import nn
from torch.export import Dim, export
from torch.export.experimental import _export_forward_backward
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e, prepare_qat_pt2e

torch.manual_seed(0)
ROWS, PICTURE = (torch.randn(3, 8),), (torch.randn(1, 2, 9, 9),)


class Call(nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.function(self, x)


def quantized(model, example, prepare=prepare_pt2e):
    config = xnnpack_quantizer.get_symmetric_quantization_config(is_qat=model.training)
    quantizer = xnnpack_quantizer.XNNPACKQuantizer().set_global(config)
    prepared = prepare(export(model, example).module(), quantizer)
    prepared(*example)
    return export(convert_pt2e(prepared), example)


def strict_slice():
    stack = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 2))
    model = Call(lambda it, x: it.stack[:2](x), stack=stack)
    to_edge(export(model.eval(), ROWS, strict=True)).to_executorch()


def integer_borders(*middle):
    model = nn.Sequential(nn.Conv2d(2, 4, 1), *middle, nn.Conv2d(4, 3, 1)).eval()
    edge = to_edge(
        quantized(model, PICTURE), compile_config=EdgeCompileConfig(_check_ir_validity=False)
    )
    edge = edge.transform([QuantizeInputs(edge, [0]), QuantizeOutputs(edge, [0])])
    edge.to_backend(XnnpackPartitioner()).to_executorch()


def delegated_whole(factor):
    inner = nn.Sequential(nn.Conv2d(2, 2, 1), nn.Upsample(scale_factor=factor, mode="bilinear"))
    edge = lower(
        export(inner.eval(), PICTURE),
        compile_config=EdgeCompileConfig(
            preserve_ops=[torch.ops.aten.upsample_bilinear2d.vec], _check_ir_validity=False
        ),
    )
    lowered = to_backend(XnnpackBackend.__name__, edge.exported_program(), [])
    to_edge(export(Call(lambda it, x: it.inner(x).tanh(), inner=lowered), PICTURE)).to_executorch()


def two_files():
    model = nn.Sequential(nn.Linear(8, 5), nn.Linear(5, 2)).eval()
    config = ExecutorchBackendConfig(external_constants=lambda node: node.name[:3])
    assert len(to_edge(export(model, ROWS)).to_executorch(config)._tensor_data) == 2


def training():
    model = Call(lambda it, x: it.layer(x).tanh().square().mean(), layer=nn.Linear(8, 2))
    to_edge(_export_forward_backward(export(model, ROWS, strict=True))).to_executorch()


def dropout_left_on():
    model = nn.Sequential(nn.Linear(8, 24), nn.Dropout(0.4), nn.Linear(24, 2))
    program = quantized(model, ROWS, prepare_qat_pt2e)
    lower(program, partitioner=[XnnpackPartitioner()]).to_executorch()


def unshared():
    kept = nn.Module()
    kept.register_buffer("total", torch.zeros(3, 8))
    add = Call(lambda it, x: it.kept.total.add_(x).sum(), kept=kept)
    read = Call(lambda it, x: it.kept.total.mul_(0.5) + x, kept=kept)
    lower({"add": export(add, ROWS), "read": export(read, ROWS)}).to_executorch()


def size_fixed_by_the_check():
    def halves(it, x):
        rows = it.layer(x.reshape(-1, 2, 4)).softmax(1).reshape(x.shape[0], 6, 4)
        return torch.cat([part.amax(1) for part in rows.split([4, 2], 1)])

    shapes = ({0: Dim("rows", min=1, max=3)},)
    program = export(
        Call(halves, layer=nn.Linear(4, 4)), (torch.randn(2, 6, 4),), None, dynamic_shapes=shapes
    )
    lower(program, [AddmmToLinearTransform()], [XnnpackPartitioner()]).to_executorch()


def state_with_gradients():
    def track(it, x):
        level = it.layer(x)
        it.low.copy_(it.low.minimum(level))
        it.high.copy_(it.high.maximum(level))
        return it.high - it.low

    model = Call(track, layer=nn.Linear(8, 2))
    for name in ("low", "high"):
        model.register_buffer(name, torch.zeros(3, 2))
    lower(export(model, ROWS), partitioner=[XnnpackPartitioner()]).to_executorch()


strict_slice()
integer_borders()
integer_borders(nn.Upsample(scale_factor=1.7, mode="bilinear"))
delegated_whole(2.0)
delegated_whole(1.7)
two_files()
training()
dropout_left_on()
unshared()
size_fixed_by_the_check()
state_with_gradients()
