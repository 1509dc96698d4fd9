"""Defines custom operators in both of torch's ways, and replaces them before it lowers."""

import pathlib

import torch
from executorch.exir import EdgeCompileConfig, to_edge
from executorch.exir.dialects._ops import ops
from executorch.exir.pass_base import ExportPass
from torch.library import Library, impl

FACTOR, SPACE = 1.5, "ours"
FACTOR *= 2
library = Library("ours", "FRAGMENT")
if not hasattr(torch.ops.ours, "tripled"):
    library.define("tripled(Tensor x) -> Tensor")
x = pathlib.Path("ran.txt").open("a").write("once")  # noqa: SIM115


@impl(library, "tripled", "CompositeExplicitAutograd")
def tripled(x):
    return x * FACTOR


@torch.library.custom_op(f"{SPACE}::waved", mutates_args=())
def waved(x: torch.Tensor) -> torch.Tensor:
    return x.sin()


@waved.register_fake
def _(x):
    return torch.empty_like(x)


class Model(torch.nn.Module):
    def forward(self, x):
        return waved(torch.ops.ours.tripled(x))


class Replace(ExportPass):
    def __init__(self, wave):
        super().__init__()
        self.wave = wave

    def call_operator(self, op, args, kwargs, meta):
        if "tripled" in op.__name__:
            op, args = ops.edge.aten.mul.Scalar, (*args, FACTOR)
        elif "waved" in op.__name__:
            op = getattr(ops.edge.aten, self.wave).default
        return super().call_operator(op, args, kwargs, meta)


for wave in ("sin", "cos"):
    program = torch.export.export(Model(), (torch.randn(2, 5),))
    edge = to_edge(program, compile_config=EdgeCompileConfig(_check_ir_validity=False))
    edge.transform([Replace(wave)]).to_executorch()
