"""XNNPACK with a delegate for each operator, as a backend of its own."""

from functools import partial

from opgap.backends import FP32, Backend, BackendTarget, Lowering, Precision


def make_partitioner(program, enable_bf16):
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner

    return XnnpackPartitioner(per_op_mode=True, enable_bf16=enable_bf16)


class PerOp(Backend):
    def lowering(self):
        return Lowering(partitioner=partial(make_partitioner, enable_bf16=self.target.fast_bf16))

    def partitioner_code(self):
        return "XnnpackPartitioner(per_op_mode=True)"


class PerOpTarget(BackendTarget):
    title = "XNNPACK, one operator at a time,"
    adapter = "opgap_per_op:PerOp"
    partitioner_class = "XnnpackPartitioner"
    precisions = (FP32, Precision("bf16", limit_db=25.0, dtype="bfloat16"))

    fast_bf16: bool = True
